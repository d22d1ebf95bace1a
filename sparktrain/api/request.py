"""What the user asks of a fit, and the checks of it that need no rows."""

from __future__ import annotations

import os
import uuid
from dataclasses import dataclass, replace
from numbers import Real
from typing import Generic

from sparktrain import checks
from sparktrain.algorithms.base import A, AlgorithmOptions
from sparktrain.api import warm_start
from sparktrain.api.backend import Backend
from sparktrain.api.fitted_model import FittedModel
from sparktrain.api.folders import open_folder
from sparktrain.checks import Auto
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.planning import plan_encoder
from sparktrain.data.encoding.schema import ColumnOptions, Needs
from sparktrain.data.shards.hold_out import ByColumn, HoldOut
from sparktrain.models.base import Model
from sparktrain.storage.checkpoints import Checkpoints
from sparktrain.storage.resuming import Resumption
from sparktrain.training import own_metrics
from sparktrain.training.journal import Journal
from sparktrain.training.observers.callbacks import require_validation_if_monitored
from sparktrain.training.observers.routing import Routing
from sparktrain.training.own_metrics import OwnMetrics

_PATH = "path"  # Spark's binaryFile source names each row so.


@dataclass(frozen=True)
class Request(Generic[A]):
    """The user's options, and the arguments of ``fit``."""

    options: AlgorithmOptions[A]
    model: Model | FittedModel
    columns: ColumnOptions
    validation: object
    epochs: int | Auto
    checkpoint_dir: str | os.PathLike[str] | None
    resume: bool
    metrics: object = None


@dataclass(frozen=True, kw_only=True)
class Checked(Generic[A]):
    options: AlgorithmOptions[A]
    model: Model
    needs: Needs
    earlier: FittedModel | None  # For a warm start.
    columns: ColumnOptions
    encoder: Encoder  # Ready to read rows.
    hold_out: HoldOut | None  # As it is presumed before any row is read.
    has_validation_table: bool
    metrics: OwnMetrics
    epochs: int | Auto
    run_id: str
    journal: Journal
    checkpoints: Checkpoints
    resumption: Resumption


def check(request: Request[A], backend: Backend) -> Checked[A]:
    """Refuse all that can be known to be wrong before any row is read."""
    options, earlier = request.options, request.model if isinstance(request.model, FittedModel) else None
    example = "a model, such as st.MLPClassifier()"
    model = earlier.model if earlier else checks.instance("The model", request.model, Model, example)
    needs = options.needs_for(model, earlier)
    columns = warm_start.columns(earlier, request.columns) if earlier else request.columns
    epochs = checks.whole_number("epochs", request.epochs, auto=True)
    validation = model.recipe.held_out if request.validation is None else request.validation
    if isinstance(validation, Real):
        validation = checks.number("validation", validation, "[0, 1)")
    has_table = not isinstance(validation, float | ByColumn)
    validates = has_table or bool(validation)
    require_validation_if_monitored(options.callbacks, validates=validates)

    run_id, journal = uuid.uuid4().hex, Journal(routing=Routing(options.router))
    checkpoints = Checkpoints(request.checkpoint_dir, open_folder, options, journal, request.resume, run_id)
    resumption = Resumption(checkpoints.latest)
    if checkpoints.path is not None:
        start = earlier and (earlier.state.tables[0].values if earlier.state.tables else earlier.state.parameters)
        arguments = {"epochs": epochs, "validation": "a table" if has_table else validation or None}
        resumption.check_options(options, model, {**vars(columns), **arguments, "the warm start": start})

    named = columns.named_columns()
    schema = backend.schema(named and [*named, *([validation.column] if isinstance(validation, ByColumn) else [])])
    if earlier:
        encoder = warm_start.encoder(earlier, schema, columns, needs)
    else:
        encoder = plan_encoder(schema, columns, needs, backend.time_zone)
    encoder = resumption.reader(encoder, schema).with_function(needs.preprocess)
    encoder = encoder.with_loss(model.own_loss) if model.own_loss else encoder  # A checkpoint holds no function.
    if encoder.query is not None and not options.repartition:
        raise ValueError(f"Rows with the same {encoder.query!r} must meet on one worker. Leave repartition=False out.")
    if encoder.preprocessed and schema.names.count(_PATH) == 1 and _PATH not in encoder.feature_columns:
        encoder = replace(encoder, row_names=_PATH)
    hold_out = None
    if not isinstance(validation, float | ByColumn):
        backend.add_validation(encoder, validation)
    elif validation:
        hold_out = HoldOut.presumed(
            encoder, schema, validation, options.seed, is_asked_for=request.validation is not None
        )
    metrics = own_metrics.checked(request.metrics, encoder)
    if metrics and not validates:
        raise ValueError("metrics are scored on validation rows, and there are none. Pass validation=0.1 or a table.")
    return Checked(
        metrics=metrics,
        options=options,
        model=resumption.model(model),
        needs=needs,
        earlier=earlier,
        columns=columns,
        encoder=encoder,
        hold_out=hold_out,
        has_validation_table=has_table,
        epochs=epochs,
        run_id=run_id,
        journal=journal,
        checkpoints=checkpoints,
        resumption=resumption,
    )
