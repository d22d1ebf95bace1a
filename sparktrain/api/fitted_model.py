"""The fitted model, with all that reaches Spark, storage or a report."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparktrain.api.folders import open_folder
from sparktrain.data.encoding.local_tables import is_spark_frame, local_batches
from sparktrain.inference.trained_model import TrainedModel
from sparktrain.storage import model_format
from sparktrain.storage.folders import is_uri
from sparktrain.training.evaluation import Evaluation

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pyspark.sql import DataFrame

NOTES = ("history", "rounds", "config", "class_balance", "best_epoch", "evaluation", "thresholds")


class FittedModel(TrainedModel):
    """A trained model with its encoder. It takes raw rows, and needs Spark only for Spark's own frames.

    Attributes:
        model: The model that was asked for.
        history: A dict for each epoch: ``epoch``, ``examples``, ``loss``, and any ``val_`` metrics.
        rounds: A dict for each round: ``round``, ``epoch``, ``steps``, ``examples``, ``loss``, ``learning_rate``. With
            the automatic optimizer, also ``opening_loss``, ``rollbacks`` and ``rate_scale``.
            Both lists have ``to_pandas()``.
        stats: Where the time went.
        config: The options, with what each ``"auto"`` chose.
        class_balance: For a classifier, each split's rows by class.
        best_epoch: The epoch that ``EarlyStopping`` or another callback marked as the best, or ``None``.
        evaluation: The validation of this model's epoch in full, with its confusion matrix or residuals; or ``None``.
        thresholds: Those of a pipeline stage, or ``None``. The class with the largest probability over its own wins.
        records: The router that got the listeners' records. It is not saved or pickled.
    """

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

    def evaluate(self, data: object, *, sample_weight: str | None = None) -> dict[str, Any]:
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

    def report(self, path: str | os.PathLike[str], data: object = None, *, sample_weight: str | None = None) -> Path:
        """Write one self-contained HTML page, with the evaluation on ``data`` or else the validation."""
        from sparktrain.report.page import write_page

        if is_uri(os.fspath(path)):
            raise ValueError(
                f"A report is written to a local file, but the path is the URI {path}. Copy it there after."
            )
        return write_page(path, self, None if data is None else self._evaluation(data, sample_weight))

    def _repr_html_(self) -> str:
        from sparktrain.report.summary import notebook_summary

        return str(notebook_summary(self))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder of JSON and safetensors. A URI, such as ``s3a://...``, goes through the Spark session."""
        model_format.write(open_folder(path), *self.stored_contents(self.model.stored()), overwrite=overwrite)

    def stored_contents(self, stored_model: object) -> tuple[dict[str, object], dict[str, object]]:
        """The saved format's parts, which may hold arrays, and its notes, which are JSON."""
        notes = {name: getattr(self, name) for name in NOTES}
        return {"model": stored_model, "encoder": self.encoder, "state": self.state}, {
            **notes,
            "stats": self.stats.events,
        }
