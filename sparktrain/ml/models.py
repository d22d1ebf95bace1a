"""The fitted transformers."""

from __future__ import annotations

import uuid
import warnings
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml import Model
from pyspark.ml.classification import ProbabilisticClassificationModel
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import DenseVector
from pyspark.ml.regression import RegressionModel
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import BooleanType, NumericType

from sparktrain import checks
from sparktrain.api.fitted_model import FittedModel
from sparktrain.data.encoding.local_tables import local_batches
from sparktrain.errors import DataError
from sparktrain.inference.predictor import Predictor
from sparktrain.ml.params import RankerParams, TrainParams, with_accessors
from sparktrain.ml.persistence import ReadableModel, Writable
from sparktrain.models.signature import Signature
from sparktrain.spark import frames, scoring
from sparktrain.training.journal import Metrics
from sparktrain.training.observers.stats import SparkTrainingStats


@dataclass(frozen=True)
class TrainingSummary:
    """``objectiveHistory`` and ``totalIterations`` count epochs. The rest is as on the fitted model."""

    history: list[Metrics]
    rounds: list[Metrics]
    stats: SparkTrainingStats
    config: dict[str, Any]

    @property
    def objectiveHistory(self) -> list[float]:
        return [epoch["loss"] for epoch in self.history]

    @property
    def totalIterations(self) -> int:
        return len(self.history)


class ModelBase(TrainParams, Writable, ReadableModel):
    hasSummary = True

    def __init__(self, fitted: FittedModel) -> None:
        super().__init__()
        self._fitted = fitted

    def to_local(self) -> FittedModel:
        """The same model, which predicts without Spark and has ``report``, ``plot`` and ``save``."""
        return self._fitted

    @property
    def history(self) -> list[Metrics]:
        return self._fitted.history

    @property
    def summary(self) -> TrainingSummary:
        return TrainingSummary(self.history, self._fitted.rounds, self._fitted.stats, self._fitted.config)

    @property
    def numFeatures(self) -> int:
        return Signature.of(self._fitted.encoder).inputs

    def evaluate(self, dataset: DataFrame) -> dict[str, Any]:
        weight = self.getWeightCol() if self.isDefined("weightCol") else None
        fitted = replace(self.to_local(), encoder=self._predictor().encoder)
        return fitted.evaluate(dataset, sample_weight=weight if weight in frames.arrow_schema(dataset).names else None)

    def _feature_columns(self) -> list[str]:
        names = self.getOrDefault("featuresCols") if self.isSet("featuresCols") else None
        encoder = self._fitted.encoder
        names = names or ([self.getFeaturesCol()] if self.isSet("featuresCol") else None)
        return encoder.leaves(names) if names else encoder.feature_columns

    def _predictor(self) -> Predictor:
        """The predictor for the feature columns that the Params name now, which may not be those of training."""
        predictor, encoder, names = self.to_local().predictor, self._fitted.encoder, self._feature_columns()
        if names == encoder.feature_columns:
            return predictor
        if len(names) != len(encoder.features):
            raise ValueError(f"The model reads {encoder.feature_columns}, but its Params name {names}. Name as many.")
        new = dict(zip(encoder.features, names, strict=True))
        features = [replace(feature, column=new.get(feature, feature.column)) for feature in encoder.given_features]
        renamed = dict(zip(encoder.feature_columns, names, strict=True))
        layouts = {renamed.get(name, name): layout for name, layout in (encoder.layouts or {}).items()}
        inputs = [replace(encoder.inputs[0], features=features)]
        return replace(predictor, encoder=replace(encoder, inputs=inputs, layouts=layouts))

    def _scored(self, dataset: DataFrame, params: dict[str, str], predictor: Predictor | None = None) -> DataFrame:
        """Add the scores as columns.

        ``params`` has, for each kind of score, the Param that names its column. An empty name leaves it out.
        """
        names = {kind: self.getOrDefault(param) for kind, param in params.items() if self.getOrDefault(param)}
        taken = [name.lower() for name in [*dataset.columns, *names.values()]]
        for kind, name in names.items():
            if taken.count(name.lower()) > 1:
                raise DataError(f"The frame already has a column {name!r}. Drop it, or set another {params[kind]}.")
        temporary = {kind: f"{kind}_{uuid.uuid4().hex}" for kind in params}
        scored = scoring.transform(predictor or self._predictor(), dataset, temporary)
        columns = {kind: F.col(name) for kind, name in temporary.items()}
        if isinstance(scored.schema[temporary["prediction"]].dataType, NumericType | BooleanType):
            columns["prediction"] = columns["prediction"].cast("double")
        added = [
            columns[kind].alias(name) if kind == "prediction" else self._as_vector(columns[kind], name)
            for kind, name in names.items()
        ]
        return scored.select("*", *added).drop(*temporary.values())

    def _as_vector(self, scores: Column, name: str) -> Column:
        """The scores as a Vector with its length in the metadata, by which Spark's binary evaluator checks for two."""
        return array_to_vector(scores).alias(name, metadata={"ml_attr": {"num_attrs": len(self._fitted.classes)}})

    def _one_row(self, kind: str, value: object) -> Any:
        predictor = self._predictor()
        batches = local_batches([value], predictor.encoder, predictor.encoder.input_columns)
        (scores,) = predictor.scores(batches, [kind]).values()
        is_number = pa.types.is_integer(scores.type) or pa.types.is_boolean(scores.type)
        return float(scores[0].as_py()) if is_number else scores[0].as_py()

    def predict(self, value: object) -> Any:
        """Predict for one Vector, Row or dict."""
        return self._one_row("prediction", value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}: uid={self.uid}, {self._fitted!r}"


@with_accessors
class SparkTrainRegressorModel(ModelBase, RegressionModel):
    def _transform(self, dataset: DataFrame) -> DataFrame:
        return self._scored(dataset, {"prediction": "predictionCol"})


@with_accessors
class SparkTrainRankerModel(ModelBase, RankerParams, Model):
    """Its ``prediction`` is a score, by which the rows of one query are to be sorted in falling order."""

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return self._scored(dataset, {"prediction": "predictionCol"})


@with_accessors
class SparkTrainClassifierModel(ModelBase, ProbabilisticClassificationModel):
    """``rawPrediction`` and ``probability`` are Vectors in the order of ``classes``."""

    def __init__(self, fitted: FittedModel) -> None:
        super().__init__(fitted)
        if fitted.thresholds is not None:
            self.setThresholds(fitted.thresholds)

    @property
    def classes(self) -> list[object]:
        return np.asarray(self._fitted.classes).tolist()

    @property
    def numClasses(self) -> int:
        return len(self.classes)

    def predictRaw(self, value: object) -> DenseVector:
        return DenseVector(self._one_row("raw", value))

    def predictProbability(self, value: object) -> DenseVector:
        return DenseVector(self._one_row("probability", value))

    def to_local(self) -> FittedModel:
        """The same model with its ``thresholds``. It needs no Spark, and has ``report``, ``plot`` and ``save``."""
        thresholds = list(self.getThresholds()) if self.isSet("thresholds") else None
        if thresholds is not None and (len(thresholds) != self.numClasses or min(thresholds) < 0):
            raise ValueError(
                f"thresholds needs a number of at least 0 for each of {self.classes}, but is {thresholds}."
            )
        if thresholds != self._fitted.thresholds:
            self._fitted = replace(self._fitted, thresholds=thresholds)
        return self._fitted

    def _transform(self, dataset: DataFrame) -> DataFrame:
        if self.getLabelCol() in dataset.columns:
            warn_unless_indexed(self)
        params = {"raw": "rawPredictionCol", "probability": "probabilityCol", "prediction": "predictionCol"}
        return self._scored(dataset, params)


def is_misread(classes: list[Any]) -> bool:
    """Whether Spark's AUC, which takes a label above 0.5 for positive, would take two classes for one.

    On other labels that are not indices, its evaluators are right or fail.
    """
    return len(classes) == 2 and isinstance(classes[0], Number) and not classes[0] <= 0.5 < classes[1]  # type: ignore[operator]


def unindexed(label: str, classes: list[Any]) -> str:
    return (
        f"The labels in {label!r} are {checks.listing(classes, 5)}, but Spark's evaluators take a label for an index "
        "into probability and rawPrediction, so their AUC and log loss would be wrong or fail. Number the classes "
        "from 0, as StringIndexer does"
    )


def warn_unless_indexed(model: SparkTrainClassifierModel) -> None:
    """Warn of numeric classes that are not 0, 1, 2 and so on, since Spark's evaluators take labels for indices."""
    classes, has_vectors = model.classes, model.getRawPredictionCol() or model.getProbabilityCol()
    if has_vectors and isinstance(classes[0], Number) and classes != list(range(len(classes))):
        warnings.warn(f"{unindexed(model.getLabelCol(), classes)}, or use this model's own evaluate.", stacklevel=4)
