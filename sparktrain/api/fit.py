"""The steps of a fit before and after the round loop, whatever holds the rows."""

from __future__ import annotations

import logging
import os
import uuid
import warnings
from collections.abc import Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain import checks
from sparktrain.algorithms.averaging import auto
from sparktrain.api import warm_start
from sparktrain.api.fitted_model import FittedModel
from sparktrain.checks import Auto
from sparktrain.data.balance import class_balance
from sparktrain.data.encoding import diagnostics
from sparktrain.data.encoding.encoder import Summary
from sparktrain.data.encoding.labels import Targets
from sparktrain.data.encoding.planning import plan_encoder
from sparktrain.data.encoding.schema import ColumnOptions, Needs
from sparktrain.data.shards.chunks import SPLITS, Chunker, Contents
from sparktrain.errors import DataError, DivergenceError
from sparktrain.inference.predictor import signature_of
from sparktrain.models.base import Model
from sparktrain.models.losses import logits_of
from sparktrain.serialization import serialize
from sparktrain.storage.checkpoints import Checkpoints
from sparktrain.storage.resuming import Resumption
from sparktrain.training.journal import Journal
from sparktrain.training.loop import Exchange, Loop
from sparktrain.training.observers.callbacks import Callbacks, require_validation_if_monitored
from sparktrain.training.observers.listeners import runs_on_workers
from sparktrain.training.observers.routing import Routing
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.options import FitOptions
from sparktrain.training.schedule import Plan, make_plan
from sparktrain.training.state import State
from sparktrain.training.worker import Job

logger = logging.getLogger("sparktrain")
_CALLERS_OF_FIT = 4  # The stack level at which a warning points to the user's own line.


class Fitting:
    """One fit. Its owner moves the rows, and calls the public methods in the order in which they stand here.

    Attributes:
        validation: A fraction above zero, the table that was given, or ``None``.
    """

    def __init__(
        self,
        options: FitOptions,
        model: Model | FittedModel,
        columns: ColumnOptions,
        *,
        validation: Any,
        epochs: int | Auto,
        checkpoint_dir: str | os.PathLike[str] | None,
        resume: bool,
    ) -> None:
        self._options, self._earlier = options, model if isinstance(model, FittedModel) else None
        example = "a model, such as st.MLPClassifier()"
        self.model = self._earlier.model if self._earlier else checks.instance("The model", model, Model, example)
        self._check_model()
        self.columns = warm_start.columns(self._earlier, columns) if self._earlier else columns
        self._epochs = checks.whole_number("epochs", epochs, auto=True)
        is_fraction = isinstance(validation, Real)
        self.validation = (checks.number("validation", validation, "[0, 1)") or None) if is_fraction else validation
        require_validation_if_monitored(options.callbacks, validates=self.validation is not None)
        self._listeners = [listener for listener in options.listeners if runs_on_workers(listener)]
        self.run_id = uuid.uuid4().hex
        self.journal = Journal(routing=Routing(options.router))
        self._checkpoints = Checkpoints(
            checkpoint_dir, options, self.journal, self._checkpoint, resume=resume, run_id=self.run_id
        )
        self._resumption = Resumption(self._checkpoints.latest)
        if checkpoint_dir is not None:
            arguments = {
                **vars(self.columns),
                "epochs": self._epochs,
                "validation": self.validation if is_fraction or validation is None else "a table",
                "the warm start": self._earlier and self._earlier.state.parameters,
            }
            self._resumption.check_options(options, arguments)

    def _check_model(self) -> None:
        if self._earlier:
            warm_start.require_narrow(self._earlier)

    @property
    def _needs(self) -> Needs:
        return self.model.needs

    def plan_encoder(self, schema: pa.Schema, time_zone: str) -> None:
        if self._earlier:
            self.encoder = warm_start.encoder(self._earlier, schema, self.columns)
        else:
            self.encoder = plan_encoder(schema, self.columns, self._needs, time_zone)
        self.encoder = self._resumption.reader(self.encoder, schema)

    def users_objects(self) -> dict[str, Any]:
        """What the workers need that may be the user's own code, under the words that name it in an error."""
        options = self._options
        named = {
            "The model": self.model,
            "The optimizer": getattr(options, "optimizer", None),
            "The outer optimizer": getattr(options, "outer_optimizer", None),
        }
        for role, items in (("hook", options.hooks), ("listener", self._listeners)):
            named |= {f"The {role} {type(item).__name__} (number {place})": item for place, item in enumerate(items, 1)}
        return named

    def chunker(self, slots: int) -> Chunker:
        """What deals the rows to the shards. A resumed fit keeps their number, and its way to hold rows out."""
        options = self._options
        wanted = slots if options.num_workers == "auto" else options.num_workers
        return Chunker(
            encoder=self.encoder,
            workers=self._resumption.shards(wanted) if options.repartition else None,
            seed=options.seed,
            held_out=self.validation if isinstance(self.validation, float) else 0.0,
            holds_out_by_place=self._resumption.holds_out_by_place(),
        )

    def fit_encoder(self, summary: Summary) -> None:
        self._resumption.check_summary(self.encoder, summary, is_warm=self._earlier is not None)
        if self._checkpoints.latest is None:
            fit = self.encoder.refit if self._earlier else self.encoder.fit
            self.encoder = fit(summary, self.columns.class_weight)
        self._class_shares = self.encoder.class_shares(summary)
        sample = self.encoder.encode(summary.sample, for_training=True)
        self.model = self.model.bind(signature_of(self.encoder), sample, self._options.seed)
        if self._checkpoints.path is not None:
            self._resumption.check_model(self._stored_model, self.encoder)
        for doubt in () if self._earlier else self._doubts(summary):
            warnings.warn(doubt, stacklevel=_CALLERS_OF_FIT)

    def _doubts(self, summary: Summary) -> list[str]:
        is_auto = checks.is_auto(self.columns.normalize_target) and self.columns.normalize != "none"
        of_targets = diagnostics.of_targets(
            self.encoder, summary, is_left_unscaled=is_auto and not self._needs.may_scale_targets
        )
        return [*diagnostics.of_features(self.encoder, summary), *of_targets]

    def workers(self, shards: int, rows: int) -> int:
        """How many workers train the rows that were dealt to ``shards`` shards."""
        options = self._options
        if options.repartition and options.num_workers == "auto":
            return self._resumption.workers(auto.num_workers(shards, rows))
        if options.repartition:
            return self._resumption.workers(shards)
        if options.num_workers not in ("auto", shards):
            logger.warning(
                "With repartition=False, the %d partitions replace num_workers=%s.", shards, options.num_workers
            )
        return shards

    def make_job(self, contents: Sequence[Contents]) -> Job:
        """``contents`` tells of each worker's shards."""
        rows = {split: np.stack([each.rows[split] for each in contents]) for split in SPLITS}
        if self.validation is not None and not rows["validation"].any():
            raise DataError("The validation data is empty. Give it rows or a larger fraction, or leave validation out.")
        self._workers, self._balance = len(contents), {}
        if (labels := self.encoder.class_labels) is not None:
            counts = {split: each.sum(axis=0) for split, each in rows.items() if each.any()}
            self._balance = class_balance(labels.values, counts)
        options, epochs = self._resumption.settled(self._options, self._epochs)
        plan = self._make_plan(options, rows["train"].sum(axis=1).tolist(), epochs)
        self._resumption.check_rows(contents, plan)
        hooks, listeners = self.model.adopt((self._options.hooks, self._listeners))
        self._job = Job(
            run_id=self.run_id,
            model=self.model,
            signature=signature_of(self.encoder),
            labels=self.encoder.heads,
            plan=plan,
            hooks=hooks,
            listeners=listeners,
        )
        return self._job

    def _make_plan(self, options: Any, shard_rows: Sequence[int], epochs: int | Auto) -> Plan:
        earlier_steps = warm_start.steps_taken(self._earlier) if self._earlier else 0
        is_sparse, flags = self.encoder.inputs[0].is_sparse, sum(each.flags_seen for each in self.encoder.features)
        return make_plan(
            options, self.model, shard_rows, epochs, is_sparse=is_sparse, flags=flags, earlier_steps=earlier_steps
        )

    def train(self, exchange: Exchange) -> None:
        self._exchange = exchange
        exchange.start(self._resumption.restore(self.journal) or self._first_state())
        loop = Loop(
            exchange=exchange,
            plan=self._job.plan,
            options=self._options,
            journal=self.journal,
            callbacks=Callbacks(
                self._options.callbacks, self.journal, lambda best: self._fitted(best or exchange.state)
            ),
            checkpoints=self._checkpoints,
            validates=self.validation is not None,
        )
        try:
            with self._checkpoints.taken():
                loop.run()
        except DivergenceError as error:
            error.last_good = self._fitted(exchange.state)
            raise
        self._state = self.journal.best_state or exchange.state

    def fitted(self) -> FittedModel:
        return self._fitted(self._state)

    def _first_state(self) -> State:
        job = self._job
        if self._earlier:
            return warm_start.state(self._earlier, job.plan)
        state = State.initial(job.model.on_cpu().build(job.signature), job.plan.seed)
        if (bias := self._first_bias("optimizer")) is not None:
            state.parameters[-len(bias) :] = bias
        return state

    def _first_bias(self, rule: str) -> np.ndarray | None:
        """An automatic rule has too few steps to walk out to a rare class's odds. The user's own starts from zero."""
        if self._class_shares is None or not checks.is_auto(getattr(self._options, rule)):
            return None
        return logits_of(self._class_shares) if self.model.ends_in_log_odds else None

    def _fitted(self, state: State) -> FittedModel:
        journal = self.journal
        return FittedModel(
            model=self.model,
            encoder=self.encoder,
            state=state,
            history=list(journal.history),
            rounds=list(journal.rounds),
            stats=SparkTrainingStats(journal.stats.events if self._options.collect_training_stats else ()),
            config=self._config,
            class_balance=self._balance,
            best_epoch=journal.best_epoch,
            evaluation=journal.evaluations.get(
                str(journal.best_epoch if state is journal.best_state else len(journal.history))
            ),
            records=journal.routing.router,
        )

    @cached_property
    def _config(self) -> dict[str, Any]:
        columns, targets = self.columns, [each for each in self.encoder.labels if isinstance(each, Targets)]
        choices = {name: getattr(columns, name) for name in ("categorical", "hash_features")}
        config = {
            **self._options.settings(),
            **self._job.plan.settings(),
            "num_workers": self._workers,
            "features": self.encoder.feature_columns,
            "label": columns.label if isinstance(columns.label, str) else self.encoder.label_columns,
            "sample_weight": columns.sample_weight,
            "normalize": self.encoder.inputs[0].normalizer.name,
            "normalize_target": targets[0].normalizer.name if targets else None,
            **{name: getattr(self._options, name) for name in ("hooks", "listeners", "callbacks")},
        }
        kept = {name: self._earlier.config.get(name) for name in ("label", *choices)} if self._earlier else {}
        listed = {name: each.tolist() if hasattr(each, "tolist") else each for name, each in choices.items()}
        return {**serialize({**config, **listed}, {}, strict=False), **kept}

    @cached_property
    def _stored_model(self) -> Any:
        return self.model.stored()

    def _checkpoint(self) -> tuple[dict[str, Any], dict[str, Any]]:
        parts, notes = self._fitted(self._exchange.state).stored_contents(self._stored_model)
        return self._resumption.with_own(parts, notes, self.journal)
