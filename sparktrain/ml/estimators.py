"""The estimators. They turn Params into a master and the arguments of its ``fit``, and do nothing else."""

from __future__ import annotations

import re
from abc import abstractmethod
from dataclasses import dataclass
from itertools import combinations
from typing import Any, ClassVar

from pyspark.ml import Estimator
from pyspark.ml.classification import ProbabilisticClassifier
from pyspark.ml.regression import Regressor
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain.api.fitted_model import FittedModel
from sparktrain.api.masters import SparkMaster
from sparktrain.api.named_options import make_master
from sparktrain.data.encoding.schema import require_columns
from sparktrain.errors import DataError
from sparktrain.ml.models import (
    SparkTrainClassifierModel,
    SparkTrainRankerModel,
    SparkTrainRegressorModel,
    is_misread,
    unindexed,
    warn_unless_indexed,
)
from sparktrain.ml.params import RankerParams, TrainParams, with_accessors
from sparktrain.ml.persistence import Writable
from sparktrain.models.base import Model
from sparktrain.models.linear import LinearRegression, LogisticRegression
from sparktrain.models.mlp import MLPClassifier, MLPRegressor
from sparktrain.models.tabular.model import TabularClassifier, TabularRanker, TabularRegressor
from sparktrain.spark import frames
from sparktrain.training.observers.callbacks import Callback, CallbackContext

_OF_FIT = (
    "exposure metrics epochs normalize normalize_target categorical hash_features class_weight checkpoint_dir resume"
)
_EITHER = [("model", "hiddenLayers"), *combinations(["validationIndicatorCol", "validationFraction", "validation"], 2)]


class EstimatorBase(TrainParams, Writable):
    _FITTED: ClassVar[type]  # The transformer that a fit gives.

    def __init__(self, **params: object) -> None:
        super().__init__()
        self.setParams(**params)

    def _fit(self, dataset: DataFrame) -> Any:
        given = {param.name: self.getOrDefault(param) for param in self.params if self.isSet(param)}
        for one, other in _EITHER:
            if given.get(one) not in (None, "") and given.get(other) is not None:
                raise ValueError(f"Both {one} and {other} are set. Clear one of them.")
        options = {re.sub("[A-Z]", r"_\g<0>", name).lower(): value for name, value in given.items()}
        master = self._master({**options, "seed": self.getSeed()})
        model, dataset, arguments = self._task(dataset, given)
        train, validation = self._split(dataset, given.get("validationIndicatorCol"))
        usual = {name: options[name] for name in _OF_FIT.split() if name in options}
        usual["sample_weight"] = given.get("weightCol") or None
        usual["validation"] = (
            given.get("validation", given.get("validationFraction")) if validation is None else validation
        )
        fitted = master.fit(model, train, **{**usual, **arguments})
        return self._copyValues(self._FITTED(fitted))._resetUid(self.uid)

    @abstractmethod
    def _task(self, dataset: DataFrame, given: dict[str, Any]) -> tuple[Any, DataFrame, dict[str, Any]]:
        """The model, its rows, and the arguments of ``fit`` that name their columns."""

    def _master(self, options: dict[str, object]) -> SparkMaster:
        has_servers = "updater" in options or "num_servers" in options

        def misplaced(option: str) -> str:
            name = re.sub("_(.)", lambda match: match[1].upper(), option)
            return (
                f"{name} is for {'averaging' if has_servers else 'a parameter server'}, and it is updater or "
                f"numServers that chooses a parameter server. Clear {name}, or change those."
            )

        return make_master(options, has_servers=has_servers, misplaced=misplaced)

    def _split(self, dataset: DataFrame, indicator: str | None) -> tuple[DataFrame, DataFrame | None]:
        if not indicator:
            return dataset, None
        require_columns(dataset.columns, [indicator], "The validationIndicatorCol")
        if (kind := dataset.schema[indicator].dataType.simpleString()) != "boolean":
            raise DataError(f"The validationIndicatorCol {indicator!r} is {kind}, but must be boolean. Cast it.")
        is_held = F.coalesce(frames.column(indicator), F.lit(False))
        return dataset.where(~is_held), dataset.where(is_held)


class _Estimator(EstimatorBase):
    _TASK: ClassVar[str]
    _KINDS: ClassVar[tuple[type, type, type]]  # The linear model, the MLP and the network for tables.

    def _task(self, dataset: DataFrame, given: dict[str, Any]) -> tuple[Any, DataFrame, dict[str, Any]]:
        model = self._default_model() if given.get("model") is None else self._checked(given["model"])
        is_warm = isinstance(model, FittedModel) and not (self.isSet("featuresCol") or "featuresCols" in given)
        features = None if is_warm else given.get("featuresCols") or self.getFeaturesCol()
        return model, dataset, {"features": features, "label": self.getLabelCol()}

    def _default_model(self) -> Model:
        linear, mlp, tabular = self._KINDS
        if self.isDefined("hiddenLayers"):
            layers = self.getOrDefault("hiddenLayers")
            return mlp(hidden_layer_sizes=layers) if layers else linear()
        return tabular() if self.isSet("featuresCols") and self.getOrDefault("featuresCols") else mlp()

    def _checked(self, model: Model | FittedModel) -> Model | FittedModel:
        task = getattr(model.model if isinstance(model, FittedModel) else model, "task", self._TASK)
        if task != self._TASK:
            raise ValueError(
                f"{type(self).__name__} is for {self._TASK}, but the model {model!r:.80} is for {task}. "
                "Use the other estimator, or another model."
            )
        return model


@dataclass(frozen=True)
class _LabelCheck(Callback):
    """Refuses, before the first round, classes for which Spark's evaluators would give wrong numbers."""

    label: str

    def on_fit_start(self, context: CallbackContext) -> None:
        if is_misread(classes := context.model().classes):
            raise DataError(
                f'{unindexed(self.label, classes)}. To keep them, set rawPredictionCol and probabilityCol to "".'
            )


@with_accessors
class SparkTrainClassifier(_Estimator, ProbabilisticClassifier):
    """Trains a classifier. Its Params are keyword arguments: the masters' options and ``fit``'s, in camel case.

    Example:
        >>> from pyspark.ml.linalg import Vectors
        >>> from sparktrain.ml import SparkTrainClassifier
        >>> rows = spark.createDataFrame([(Vectors.dense(1), 0), (Vectors.dense(9), 1)] * 50, ["features", "label"])
        >>> model = SparkTrainClassifier(model=st.LogisticRegression(), epochs=3, seed=0).fit(rows)
        >>> model.predict(Vectors.dense(7))
        1.0
    """

    _TASK, _FITTED = "classification", SparkTrainClassifierModel
    _KINDS = LogisticRegression, MLPClassifier, TabularClassifier

    def _master(self, options: dict[str, object]) -> SparkMaster:
        master = super()._master(options)
        if self.getRawPredictionCol() or self.getProbabilityCol():
            master.callbacks = [_LabelCheck(self.getLabelCol()), *master.callbacks]
        return master

    def _fit(self, dataset: DataFrame) -> SparkTrainClassifierModel:
        warn_unless_indexed(model := super()._fit(dataset))
        return model


@with_accessors
class SparkTrainRegressor(_Estimator, Regressor):
    """Trains a regression. Its Params are keyword arguments: the masters' options and ``fit``'s, in camel case."""

    _TASK, _FITTED = "regression", SparkTrainRegressorModel
    _KINDS = LinearRegression, MLPRegressor, TabularRegressor


@with_accessors
class SparkTrainRanker(_Estimator, RankerParams, Estimator):
    """Trains a ``TabularRanker`` on the queries in ``queryCol``. Its other Params are those of the classifier."""

    _TASK, _FITTED = TabularRanker.task, SparkTrainRankerModel

    def _default_model(self) -> Model:
        return TabularRanker(
            hidden_layer_sizes=self.getOrDefault("hiddenLayers") if self.isSet("hiddenLayers") else "auto"
        )

    def _task(self, dataset: DataFrame, given: dict[str, Any]) -> tuple[Any, DataFrame, dict[str, Any]]:
        model, dataset, arguments = super()._task(dataset, given)
        if not (given.get("queryCol") or isinstance(model, FittedModel)):
            raise ValueError('A ranker needs the column that says which rows compete. Set it: queryCol="search_id".')
        return model, dataset, {**arguments, "query": given.get("queryCol")}
