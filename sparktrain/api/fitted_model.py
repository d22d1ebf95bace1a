"""The fitted model, with all that reaches Spark, storage or a report."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import pyarrow as pa

from sparktrain import checks
from sparktrain.api.folders import open_folder
from sparktrain.api.recommending import RecommendingModel
from sparktrain.data.encoding.local_tables import is_pair, is_spark_frame, local_batches
from sparktrain.data.heads.queries import QueryHead
from sparktrain.data.heads.targets import Targets
from sparktrain.inference import conformal, decisions, importance, shapley
from sparktrain.inference.decisions import MERITS
from sparktrain.inference.predictor import Predictor, Task, Totalling
from sparktrain.inference.segments import Segments
from sparktrain.storage import model_format
from sparktrain.storage.folders import is_uri
from sparktrain.training import own_metrics
from sparktrain.training.own_metrics import OwnMetrics

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure
    from pyspark.sql import DataFrame

NOTES = ("history", "rounds", "config", "class_balance", "best_epoch", "evaluation", "thresholds")


class FittedModel(RecommendingModel):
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
        thresholds: One for each class, or ``None``. The class with the largest probability over its own wins.
        calibration: The ``scale`` and ``shifts`` that ``calibrate`` found, or ``None``.
        profile: The histograms of the training rows that ``drift`` compares with, or ``None``.
        records: The router that got the listeners' records. It is not saved or pickled.

    Example:
        >>> rows = {"x": [1, 2, 8, 9] * 25, "label": ["low", "low", "high", "high"] * 25}
        >>> fitted = st.ParallelWrapper(num_workers=2, seed=0).fit(st.LogisticRegression(), rows, epochs=3)
        >>> fitted.evaluate({"x": [3, 7], "label": ["low", "high"]})["accuracy"]
        1.0
        >>> fitted.save("model")
        >>> st.load("model").predict({"x": [3, 7]}).tolist()
        ['low', 'high']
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

    @overload
    def evaluate(
        self, data: object, *, sample_weight: str | None = None, metrics: OwnMetrics | None = None, by: None = None
    ) -> dict[str, Any]: ...

    @overload
    def evaluate(
        self, data: object, *, sample_weight: str | None = None, metrics: OwnMetrics | None = None, by: str
    ) -> pd.DataFrame: ...

    def evaluate(
        self,
        data: object,
        *,
        sample_weight: str | None = None,
        metrics: OwnMetrics | None = None,
        by: str | None = None,
    ) -> dict[str, Any] | pd.DataFrame:
        """The loss and metrics on a Spark DataFrame or a local table that has the label column.

        Args:
            metrics: Your own, by name. Each takes arrays of labels and predictions, and gives a number for each row,
                of which the mean is reported. A classifier's may also have an argument named ``probabilities``.
            by: A column of up to 1,000 values. The result is then a pandas frame with a row for each of them.
        """
        own = own_metrics.checked(metrics, self.encoder)
        if by is None:
            return self._total(Predictor.evaluate, data, sample_weight, metrics=own).metrics()
        checks.instance("by", by, str, "the name of a column")
        return self._total(Segments.of, data, sample_weight, metrics=own, by=by).to_pandas()

    def drift(self, data: Any) -> pd.DataFrame:
        """How far ``data``, which needs no labels, is from the training rows.

        The frame has a row for each feature ``column``, and a last one for the prediction. ``psi`` is the population
        stability index, ``nulls`` the share of nulls, and ``unseen`` the share of values that training did not know.
        """
        self.predictor.require_row_scores()
        if not shapley.is_possible(self.encoder):
            raise TypeError("drift is for a model with one matrix of features, and this one has tensors or named ones.")
        if self.profile is None:
            raise ValueError(
                "The model has no summary of its training rows, as it is a checkpoint's or an earlier version's. "
                "Fit it again, or train it on for an epoch."
            )
        rows = data[0] if is_pair(data) else data
        return self.profile.compared(self.encoder, self._total(self.profile.tallies, rows, None, labelled=False))

    def feature_importance(self, data: object, *, sample_weight: str | None = None) -> dict[str, float]:
        """For each feature column, how far the loss on labelled ``data`` rises when it is shuffled. Largest first."""
        self.predictor.require_row_scores()
        donors = self._total(importance.sample_rows, data, sample_weight).rows
        return self._total(partial(importance.rises, donors), data, sample_weight).by_column(
            self.encoder.feature_columns
        )

    def explain(self, data: Any, *, explanation_column: str = "explanation") -> Any:
        """Each row's ``base_value`` and each feature column's contribution, which add up to the row's output.

        The output is a regression's prediction, the second class's log-odds, or a list of the logits of more classes.
        The base value is its mean over the training rows.
        Local rows give a pandas frame. A Spark DataFrame gets one more column, which is a struct.
        """
        if is_spark_frame(data):
            from sparktrain.spark import scoring

            return scoring.transform(self.predictor, data, {"explanation": explanation_column})
        scores = self.predictor.scores(local_batches(data, self.encoder, self.encoder.feature_columns), ["explanation"])
        table = pa.table({name: each for (_, name), each in scores.items()}).to_pandas()
        return table.set_axis(data.index) if isinstance(data, type(table)) else table

    def calibrate(self, data: object, *, sample_weight: str | None = None) -> FittedModel:
        """A new model whose probabilities or quantiles hold for ``data``, which it was not trained on.

        A classifier's thresholds are moved with its probabilities, so that the predictions stay as they were.
        Quantiles become conformal, and keep to the target's natural range.
        """
        plain, head = replace(self, calibration=None, evaluation=None), self.encoder.labels[0]
        if isinstance(head, Targets) and head.objective.levels:
            head, shifts = conformal.calibrated(head, plain._total(decisions.sample_outputs, data, sample_weight))
            return replace(plain, encoder=replace(self.encoder, labels=[head]), calibration=shifts)
        self._require_classes("calibrate", 'a regressor with loss="quantile"')
        found = decisions.calibration_of(plain._total(decisions.sample_outputs, data, sample_weight))
        thresholds = self.thresholds and decisions.moved_thresholds(self.thresholds, self.calibration, found)
        return replace(plain, calibration=found, thresholds=thresholds)

    def with_threshold(
        self,
        threshold: float | Sequence[float] | str | decisions.Merit,
        data: object = None,
        *,
        sample_weight: str | None = None,
    ) -> FittedModel:
        """A new classifier that predicts the second class where its probability is above the threshold.

        Args:
            threshold: That probability, or a list with one for each class. With ``data``, what it is to maximize:
                ``"f1"``, ``"accuracy"``, ``"balanced_accuracy"``, or a function of arrays of ``tp, fp, fn, tn``.
        """
        self._require_classes("with_threshold")
        if len(self.classes) > 2 or not (isinstance(threshold, str) or callable(threshold)):
            thresholds = decisions.given_thresholds(threshold, self.classes)
            if data is not None:
                raise ValueError("data is for finding a threshold, but one was given. Pass a metric's name instead.")
        else:
            merit = threshold if callable(threshold) else MERITS[checks.one_of("threshold", threshold, MERITS)]
            if data is None:
                raise ValueError('The best threshold is found on labelled rows. Pass them: with_threshold("f1", df).')
            evaluation = self._total(Predictor.evaluate, data, sample_weight)
            evaluation.require_rows()
            thresholds = decisions.best_thresholds(evaluation.totals[""].histograms[0], merit)
        return replace(self, thresholds=thresholds, evaluation=None)

    def _require_classes(self, method: str, *others: str) -> None:
        if self.encoder.class_labels is None or self.encoder.label_names is not None:
            wanted = " or ".join(["a classifier with one label column", *others])
            raise TypeError(f"{method} is for {wanted}, which {self.model!r} is not.")

    def _total(
        self, function: Totalling, data: Any, sample_weight: str | None, *, labelled: bool = True, **settings: Any
    ) -> Any:
        predictor, head = replace(self.predictor.weighted_by(sample_weight), **settings), self.encoder.labels[0]
        if not is_spark_frame(data):
            batches = local_batches(data, self.encoder, predictor.columns(labelled=labelled))
            return function(
                predictor, head.by_query(batches) if labelled and isinstance(head, QueryHead) else batches, Task()
            )
        from sparktrain.spark import scoring

        return scoring.total(predictor, data, function, labelled=labelled)

    def plot(self) -> Figure:
        """The learning curves, as a matplotlib figure."""
        from sparktrain.report.plots import learning_curves

        return learning_curves(self)

    def report(
        self,
        path: str | os.PathLike[str],
        data: object = None,
        *,
        sample_weight: str | None = None,
        by: str | None = None,
    ) -> Path:
        """Write one self-contained HTML page, with the evaluation on ``data`` or else the validation.

        Given ``data``, it also shows their drift and, for a column ``by``, the metrics of its segments.
        """
        from sparktrain.report import columns, monitoring
        from sparktrain.report.page import write_page

        if is_uri(os.fspath(path)):
            raise ValueError(
                f"A report is written to a local file, but the path is the URI {path}. Copy it there after."
            )
        if data is None:
            if by is not None:
                raise ValueError("by divides the given rows, and there are none. Pass data too.")
            return write_page(path, self, None)
        evaluation, predictor = self._total(Predictor.evaluate, data, sample_weight), self.predictor
        sections = [] if by is None else [*monitoring.segments(self.evaluate(data, sample_weight=sample_weight, by=by))]
        sections += monitoring.drift(self.drift(data)) if self.profile else ()
        if columns.can_show(predictor):
            rows = self._total(importance.sample_rows, data, sample_weight).rows
            on_driver = Predictor(self.model.on_cpu(), self.encoder, predictor.state, calibration=self.calibration)
            sections += columns.section(on_driver.weighted_by(sample_weight), rows)
        return write_page(path, self, evaluation, sections)

    def _repr_html_(self) -> str:
        from sparktrain.report.summary import notebook_summary

        return str(notebook_summary(self))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder of JSON and safetensors. A URI, such as ``s3a://...``, goes through the Spark session."""
        model_format.write(open_folder(path), *self.stored_contents(self.model.stored()), overwrite=overwrite)

    def stored_contents(self, stored_model: object) -> tuple[dict[str, object], dict[str, object]]:
        """The saved format's parts, which may hold arrays, and its notes, which are JSON."""
        notes = {name: getattr(self, name) for name in NOTES}
        parts = {"model": stored_model, "encoder": self.encoder, "state": self.state, "calibration": self.calibration}
        return parts | {"profile": self.profile}, {**notes, "stats": self.stats.events}
