"""The fitted model."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sparktrain.data import arrow
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.labels import ClassLabels
from sparktrain.data.encoding.local_tables import is_spark_frame, local_batches
from sparktrain.data.limits import MAX_WIDTH
from sparktrain.errors import DataError
from sparktrain.inference.predictor import Predictor, signature_of
from sparktrain.models.base import Model
from sparktrain.storage import model_format
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.observers.records import StatsStorageRouter
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.sparse_state import SparseState
from sparktrain.training.state import State

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure
    from pyspark.sql import DataFrame

NOTES = ("history", "rounds", "config", "class_balance", "best_epoch", "evaluation", "thresholds")


class _Rows(list[dict[str, Any]]):
    def to_pandas(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self)


@dataclass(kw_only=True, eq=False, repr=False)
class FittedModel:
    """A trained model with its encoder. It takes raw rows, and needs Spark only for Spark's own frames.

    Attributes:
        model: The model that was asked for.
        history: A dict for each epoch: ``epoch``, ``examples``, ``loss``, and any ``val_`` metrics.
        rounds: A dict for each round: ``round``, ``epoch``, ``steps``, ``examples``, ``loss``, ``learning_rate``.
            Both lists have ``to_pandas()``.
        stats: Where the time went.
        config: The options, with what each ``"auto"`` chose.
        class_balance: For a classifier, each split's rows by class.
        best_epoch: The epoch that ``EarlyStopping`` or another callback marked as the best, or ``None``.
        evaluation: The validation of this model's epoch in full, with its confusion matrix or residuals; or ``None``.
        thresholds: Those of a pipeline stage, or ``None``. The class with the largest probability over its own wins.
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
    best_epoch: int | None = None
    evaluation: dict[str, Any] | None = None
    records: StatsStorageRouter | None = field(default=None)
    thresholds: list[float] | None = None

    def __post_init__(self) -> None:
        self.history, self.rounds = _Rows(self.history), _Rows(self.rounds)

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.model, self.encoder, self.state.for_scoring(), self.thresholds)

    @property
    def dense_state(self) -> State:
        return self.state.dense(self.model, signature_of(self.encoder))

    @property
    def flat_parameters(self) -> np.ndarray:
        """A copy of all parameters. A linear model's are the encoded features' weights in order, then any intercept."""
        return self.dense_state.parameters.copy()

    @property
    def named_parameters(self) -> dict[str, np.ndarray]:
        return self.dense_state.named(self.model, signature_of(self.encoder))

    @property
    def sparse_parameters(self) -> dict[str, Any]:
        """A linear model's ``named_parameters``, with the weights as a SciPy array. It works at any width."""
        if not self.model.is_linear:
            raise TypeError(f"{self.model!r} is not a linear model. Its weights are in named_parameters.")
        signature, state = signature_of(self.encoder), self.state
        if not isinstance(state, SparseState):
            state = SparseState.of_dense(state.parameters.reshape(-1, signature.outputs))
        return state.named(self.model, signature)

    @property
    def classes(self) -> Any:
        """The labels in sorted order, which is that of the probabilities; ``None`` for a regression.

        For named labels, this and the predictions are dicts by name.
        """
        heads = self.encoder.heads.items()
        return self._by_head({name: each.values if isinstance(each, ClassLabels) else None for name, each in heads})

    def _by_head(self, values: dict[str, Any]) -> Any:
        return next(iter(values.values())) if self.encoder.label_names is None else values

    @property
    def feature_names(self) -> list[str]:
        """A name for each encoded feature."""
        if (width := signature_of(self.encoder).inputs) > MAX_WIDTH:
            raise ValueError(f"The model has {width:,} features, too many to name. Use describe_columns().")
        return [name for feature in self.encoder.features for name in feature.names()]

    def describe_columns(self) -> list[dict[str, Any]]:
        """For each feature column: its ``kind``, ``width``, ``nulls`` in training, and ``treatment`` in words."""
        return self.encoder.describe()

    def predict(self, data: Any) -> Any:
        """Each row's label or targets, in the label column's own values.

        ``data`` is a pandas or Arrow table, a dict of columns, one or several rows as dicts, or a NumPy or SciPy
        matrix of the feature columns in order.
        """
        return self._scores(data, "prediction")

    def predict_proba(self, data: Any) -> Any:
        """Each row's probability of each of ``classes``."""
        if not self.predictor.types(["probability"]):
            raise TypeError(
                f"{self.model!r} does not give each row a class, and so has no probabilities. Call predict."
            )
        return self._scores(data, "probability")

    def _scores(self, data: Any, kind: str) -> Any:
        scores = self.predictor.scores(local_batches(data, self.encoder, self.encoder.feature_columns), [kind])
        arrays = {name: arrow.from_lists(column) for (_, name), column in scores.items()}
        for name, labels in self.encoder.heads.items():
            if kind == "probability" and isinstance(labels, ClassLabels):  # Also with no rows.
                arrays[name] = arrays[name].reshape(-1, len(labels.classes or ()))
        return self._by_head(arrays)

    def encode(self, data: Any) -> Any:
        """What the network gets for these raw rows: a matrix, or a ``MultiDataSet`` without labels."""
        batches = local_batches(data, self.encoder, self.encoder.feature_columns)
        if not batches:
            raise DataError("The input is empty. Pass at least one row.")
        return self.encoder.encode_inputs(batches[0])

    def to_torch(self) -> Any:
        """A ``TorchModel``'s trained module: a new one, on the CPU and in eval mode. It takes what ``encode`` gives."""
        if not hasattr(self.model, "trained_module"):
            raise TypeError(f"{self.model!r} is not a TorchModel. Its weights are in named_parameters.")
        return self.model.trained_module(signature_of(self.encoder), self.state.values)

    def transform(
        self, df: DataFrame, *, prediction_column: str = "prediction", probability_column: str | None = "probability"
    ) -> DataFrame:
        """``df`` with the prediction added and, for a classifier, an array of the probabilities of ``classes``."""
        if not is_spark_frame(df):
            raise TypeError(f"transform takes a Spark DataFrame, but got {type(df).__name__}. For that, call predict.")
        from sparktrain.spark import scoring

        return scoring.transform(
            self.predictor, df, {"prediction": prediction_column, "probability": probability_column}
        )

    def evaluate(self, data: Any, *, sample_weight: str | None = None) -> dict[str, Any]:
        """The loss and metrics on a Spark DataFrame or a local table that has the label column."""
        return self._evaluation(data, sample_weight).metrics()

    def _evaluation(self, data: Any, sample_weight: str | None) -> Evaluation:
        predictor = self.predictor.weighted_by(sample_weight)
        if not is_spark_frame(data):
            return predictor.evaluate(local_batches(data, self.encoder, predictor.encoder.columns))
        from sparktrain.spark import scoring

        return scoring.evaluate(predictor, data)

    def plot(self) -> Figure:
        """The learning curves, as a matplotlib figure."""
        from sparktrain.report.plots import learning_curves

        return learning_curves(self)

    def report(self, path: str | os.PathLike[str], data: Any = None, *, sample_weight: str | None = None) -> Path:
        """Write one self-contained HTML page, with the evaluation on ``data`` or else the validation."""
        from sparktrain.report.page import write_page

        if model_format.is_uri(os.fspath(path)):
            raise ValueError(
                f"A report is written to a local file, but the path is the URI {path}. Copy it there after."
            )
        return write_page(path, self, None if data is None else self._evaluation(data, sample_weight))

    def _repr_html_(self) -> str:
        from sparktrain.report.summary import notebook_summary

        return str(notebook_summary(self))

    @property
    def kept_record(self) -> dict[str, Any]:
        """The history's record of the best epoch, or else of the last."""
        return self.history[(self.best_epoch or 0) - 1] if len(self.history) >= (self.best_epoch or 1) else {}

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder of JSON and safetensors. A URI, such as ``s3a://...``, goes through the Spark session."""
        model_format.write(path, *self.stored_contents(self.model.stored()), overwrite=overwrite)

    def stored_contents(self, stored_model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The saved format's parts, which may hold arrays, and its notes, which are JSON."""
        notes = {name: getattr(self, name) for name in NOTES}
        return {"model": stored_model, "encoder": self.encoder, "state": self.state}, {
            **notes,
            "stats": self.stats.events,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "records": None}

    def __repr__(self) -> str:
        last = self.kept_record
        shown = "".join(f", {name}={last[name]:.4g}" for name in ("loss", "val_accuracy", "val_rmse") if name in last)
        shown = shown if self.best_epoch is None else f", best_epoch={self.best_epoch}{shown}"
        return (
            f"FittedModel({self.model!r}, parameters={self.state.parameters.size}, epochs={len(self.history)}{shown})"
        )
