"""The fitted model."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sparktrain.data.encoder import Encoder
from sparktrain.data.labels import ClassLabels
from sparktrain.data.tables import is_spark_frame, local_batches
from sparktrain.models.base import Model
from sparktrain.models.losses import probabilities
from sparktrain.training import saving
from sparktrain.training.predictor import Predictor
from sparktrain.training.records import StatsStorageRouter
from sparktrain.training.state import State
from sparktrain.training.stats import Event, SparkTrainingStats

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


@dataclass(kw_only=True, eq=False, repr=False)
class FittedModel:
    """A trained model with its encoder. It takes raw rows, and needs Spark only for Spark's own frames.

    Attributes:
        model: The model that was asked for.
        history: A dict for each epoch: ``epoch``, ``examples``, ``loss``, and any ``val_`` metrics.
        rounds: A dict for each round: ``round``, ``epoch``, ``steps``, ``examples``, ``loss``, ``learning_rate``.
        stats: Where the time went.
        config: The options, with what each ``"auto"`` chose.
        class_balance: For a classifier, each split's rows by class.
        records: The router that got the listeners' records. It is not saved or pickled.
    """

    model: Model
    encoder: Encoder
    state: State
    history: list[dict[str, Any]]
    rounds: list[dict[str, Any]]
    stats: SparkTrainingStats
    config: dict[str, Any]
    class_balance: dict[str, dict[str, Any]]
    records: StatsStorageRouter | None = field(default=None)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.model, self.encoder, self.state.for_scoring())

    @property
    def flat_parameters(self) -> np.ndarray:
        """A copy of all parameters. A linear model's are the encoded features' weights in order, then any intercept."""
        return self.state.parameters.copy()

    @property
    def named_parameters(self) -> dict[str, np.ndarray]:
        return {name: view.copy() for name, view in self._predictor.network.named_parameters.items()}

    @property
    def classes(self) -> list[Any] | None:
        """The labels in sorted order, which is that of the probabilities; ``None`` for a regression."""
        labels = self.encoder.labels
        return labels.classes.to_pylist() if isinstance(labels, ClassLabels) and labels.classes is not None else None

    @property
    def feature_names(self) -> list[str]:
        """A name for each encoded feature."""
        return [name for feature in self.encoder.features for name in feature.names()]

    def describe_columns(self) -> list[dict[str, Any]]:
        """For each feature column: its ``kind``, ``width``, ``nulls`` in training, and ``treatment`` in words."""
        return self.encoder.describe()

    def predict(self, data: Any) -> np.ndarray:
        """Each row's label or targets, in the label column's own values.

        ``data`` is a pandas or Arrow table, a dict of columns, one or several rows as dicts, or a NumPy or SciPy
        matrix of the feature columns in order.
        """
        predictions = self.encoder.labels.decode(self._outputs(data))
        if isinstance(self.encoder.labels, ClassLabels) or self.encoder.labels.is_scalar:
            return predictions.to_numpy(zero_copy_only=False, writable=True)
        return predictions.values.to_numpy().reshape(-1, len(self.encoder.labels.normalizer.units)).copy()

    def predict_proba(self, data: Any) -> np.ndarray:
        """Each row's probability of each of ``classes``."""
        if self.model.task != "classification":
            raise TypeError(f"{type(self.model).__name__} is a regression and has no probabilities. Call predict.")
        return probabilities(self._outputs(data))

    def _outputs(self, data: Any) -> np.ndarray:
        return self._predictor.outputs(local_batches(data, self.encoder, self.encoder.feature_columns))

    def transform(
        self, df: DataFrame, *, prediction_column: str = "prediction", probability_column: str | None = "probability"
    ) -> DataFrame:
        """``df`` with the prediction added and, for a classifier, an array of the probabilities of ``classes``."""
        if not is_spark_frame(df):
            raise TypeError(f"transform takes a Spark DataFrame, but got {type(df).__name__}. For that, call predict.")
        from sparktrain.spark import scoring

        is_classifier = self.model.task == "classification"
        return scoring.transform(self._predictor, df, prediction_column, probability_column if is_classifier else None)

    def evaluate(self, data: Any, *, sample_weight: str | None = None) -> dict[str, Any]:
        """The loss and metrics on a Spark DataFrame or a local table that has the label column."""
        predictor = self._predictor.weighted_by(sample_weight)
        if not is_spark_frame(data):
            return predictor.evaluate(local_batches(data, self.encoder, predictor.encoder.columns)).metrics()
        from sparktrain.spark import scoring

        return scoring.evaluate(predictor, data).metrics()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder of JSON and safetensors. A URI, such as ``s3a://...``, goes through the Spark session."""
        parts = {name: getattr(self, name) for name in ("model", "encoder", "state")}
        notes = {name: getattr(self, name) for name in ("history", "rounds", "config", "class_balance")}
        saving.write(path, parts, {**notes, "stats": self.stats.events}, overwrite=overwrite)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "records": None}

    def __repr__(self) -> str:
        last = self.history[-1]
        shown = "".join(f", {name}={last[name]:.4g}" for name in ("loss", "val_accuracy", "val_rmse") if name in last)
        return f"FittedModel({self.model!r}, parameters={self.state.parameters.size}, epochs={last['epoch']}{shown})"


def load(path: str | os.PathLike[str]) -> FittedModel:
    """Open a model that ``FittedModel.save`` wrote. No stored code runs, and a local path needs no Spark."""
    parts, notes = saving.read(path)
    stats = SparkTrainingStats(Event(*event) for event in notes.pop("stats"))
    return FittedModel(**parts, **notes, stats=stats)
