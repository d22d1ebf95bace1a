"""The steps of a fit before and after the round loop, whatever holds the rows."""

from __future__ import annotations

import logging
import uuid
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain import checks
from sparktrain.checks import Auto
from sparktrain.data.balance import class_balance
from sparktrain.data.choices import plan_encoder
from sparktrain.data.encoder import Summary
from sparktrain.data.labels import Targets
from sparktrain.data.schema import ColumnOptions
from sparktrain.errors import DataError
from sparktrain.models.base import Model
from sparktrain.plain import to_plain
from sparktrain.training import auto, loop
from sparktrain.training.fitted import FittedModel
from sparktrain.training.listeners import runs_on_workers
from sparktrain.training.options import TrainingOptions
from sparktrain.training.plan import make_plan
from sparktrain.training.predictor import signature_of
from sparktrain.training.records import StatsStorage
from sparktrain.training.state import State
from sparktrain.training.stats import SparkTrainingStats
from sparktrain.training.worker import Job

logger = logging.getLogger("sparktrain")
_CALLERS_OF_FIT = 4  # The stack level at which a warning points to the user's own line.


def validation_fraction(validation: Any) -> float | None:
    return checks.number("validation", validation, "[0, 1)") if isinstance(validation, Real) else None


class Fitting:
    """One fit. Its owner calls ``fit_encoder``, ``make_job``, ``train`` and ``fitted`` in turn, and moves the rows."""

    def __init__(
        self,
        options: TrainingOptions,
        model: Model,
        schema: pa.Schema,
        columns: ColumnOptions,
        epochs: int | Auto,
        time_zone: str,
    ) -> None:
        self._options, self._columns = options, columns
        self.model = checks.instance("The model", model, Model, "a model, such as st.MLPClassifier()")
        self._epochs = checks.whole_number("epochs", epochs, auto=True)
        self._listeners = [listener for listener in options.listeners if runs_on_workers(listener)]
        self.run_id = uuid.uuid4().hex
        self.journal = loop.Journal(router=StatsStorage() if options.router is None else options.router)
        self.encoder = plan_encoder(schema, columns, model.needs, time_zone)

    def users_objects(self) -> dict[str, Any]:
        """What the workers need that may be the user's own code, under the words that name it in an error."""
        options = self._options
        named = {
            "The model": self.model,
            "The optimizer": options.optimizer,
            "The outer optimizer": options.outer_optimizer,
        }
        for role, items in (("hook", options.hooks), ("listener", self._listeners)):
            named |= {f"The {role} {type(item).__name__} (number {place})": item for place, item in enumerate(items, 1)}
        return named

    def fit_encoder(self, summary: Summary) -> None:
        self.encoder = self.encoder.fit(summary, self._columns.class_weight)
        sample = self.encoder.encode(summary.sample, for_training=True)
        self.model = self.model.bind(signature_of(self.encoder), sample, self._options.seed)
        for feature in self.encoder.features:
            if feature.looks_like_id:
                warnings.warn(
                    f"Column {feature.column!r} looks like a row id: its values do not repeat. "
                    "A model can only memorize such a column, so leave it out of features if it is one.",
                    stacklevel=_CALLERS_OF_FIT,
                )

    def workers(self, shards: int, rows: int) -> int:
        """How many workers train the rows that were dealt to ``shards`` shards."""
        options = self._options
        if options.repartition and options.num_workers == "auto":
            return auto.num_workers(shards, rows)
        if options.num_workers not in ("auto", shards):
            logger.warning(
                "With repartition=False, the %d partitions replace num_workers=%s.", shards, options.num_workers
            )
        return shards

    def make_job(self, rows: Mapping[str, np.ndarray], *, validates: bool) -> Job:
        """``rows`` has, for training and for validation, the count for each worker and class."""
        if validates and not rows["validation"].any():
            raise DataError("The validation data is empty. Give it rows or a larger fraction, or leave validation out.")
        self._validates, self._workers, self._balance = validates, len(rows["train"]), {}
        if (labels := self.encoder.class_labels) is not None:
            counts = {split: each.sum(axis=0) for split, each in rows.items() if each.any()}
            self._balance = class_balance(labels.values, counts)
        shard_rows = rows["train"].sum(axis=1).tolist()
        self._job = Job(
            run_id=self.run_id,
            model=self.model,
            signature=signature_of(self.encoder),
            labels=self.encoder.heads,
            plan=make_plan(
                self._options, self.model, shard_rows, self._epochs, is_sparse=self.encoder.inputs[0].is_sparse
            ),
            hooks=self._options.hooks,
            listeners=self._listeners,
        )
        return self._job

    def train(self, exchange: loop.Exchange) -> None:
        job = self._job
        state = State.initial(job.model.on_cpu().build(job.signature), job.plan.seed)
        self._state = loop.train(exchange, state, job.plan, self._options, self.journal, validates=self._validates)

    def fitted(self) -> FittedModel:
        plan, targets = self._job.plan, [each for each in self.encoder.labels if isinstance(each, Targets)]
        config = {
            **self._options.settings(),
            **vars(plan),
            "num_workers": self._workers,
            "features": self.encoder.feature_columns,
            "label": self._columns.label if isinstance(self._columns.label, str) else self.encoder.label_columns,
            "sample_weight": self._columns.sample_weight,
            "normalize": self.encoder.inputs[0].normalizer.name,
            "normalize_target": targets[0].normalizer.name if targets else None,
            "hooks": self._options.hooks,
            "listeners": self._options.listeners,
        }
        return FittedModel(
            model=self.model,
            encoder=self.encoder,
            state=self._state,
            history=self.journal.history,
            rounds=self.journal.rounds,
            stats=self.journal.stats if self._options.collect_training_stats else SparkTrainingStats(),
            config=to_plain(config, {}, strict=False),
            class_balance=self._balance,
            records=self.journal.router,
        )
