"""The recommenders' estimators and models. The first pair has the Params and methods of MLlib's ``ALS``."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import pyarrow as pa
from pyspark.ml import Estimator, Model
from pyspark.ml.param import TypeConverters
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, FloatType, StructField, StructType

from sparktrain import checks
from sparktrain.api.fitted_model import FittedModel
from sparktrain.data.columns.ids import IdColumn
from sparktrain.data.encoding.schema import require_columns
from sparktrain.inference.recommending.base import Recommender
from sparktrain.inference.recommending.kinds import ByHistory, ByRow
from sparktrain.ml.estimators import EstimatorBase
from sparktrain.ml.models import ModelBase
from sparktrain.ml.params import TrainParams, param, with_accessors
from sparktrain.models.factorization import MatrixFactorization
from sparktrain.models.history.model import HistoryRecommender
from sparktrain.spark import frames, recommending


class _RecommenderParams(TrainParams):
    userCol = param("userCol", "the column of users' ids, of any scalar type", TypeConverters.toString)
    itemCol = param("itemCol", "the column of items' ids, of any scalar type", TypeConverters.toString)
    ratingCol = param("ratingCol", "the ratings or, with implicitPrefs, any strengths", TypeConverters.toString)
    regParam = param("regParam", "MatrixFactorization's l2")
    maxIter = param("maxIter", "ALS's name for epochs", TypeConverters.toInt)
    implicitPrefs = param("implicitPrefs", "whether rows are pairs that happened", TypeConverters.toBoolean)
    alpha = param("alpha", "an implicit pair weighs log(1 + alpha * strength)", TypeConverters.toFloat)
    coldStartStrategy = param(
        "coldStartStrategy",
        "what an unknown id gets: unknown for the trained row, nan or drop",
        TypeConverters.toString,
    )

    def _set_defaults(self) -> None:
        self._setDefault(userCol="user", itemCol="item", ratingCol="rating", regParam="auto")
        self._setDefault(implicitPrefs=False, alpha=1.0, coldStartStrategy="unknown")

    @property
    def _pair(self) -> list[str]:
        return [self.getOrDefault("userCol"), self.getOrDefault("itemCol")]

    @property
    def _cold_start(self) -> str:
        strategy = self.getOrDefault("coldStartStrategy").lower()
        return checks.one_of("coldStartStrategy", strategy, ["unknown", "nan", "drop"])


@with_accessors
class SparkTrainRecommenderModel(_RecommenderParams, ModelBase, Model):
    """Recommendations come as ``ALSModel``'s do: for each id, an array of structs of the other id and ``rating``."""

    def __init__(self, fitted: FittedModel) -> None:
        super().__init__(fitted)
        self._set_defaults()
        self._setDefault(**dict(zip(("userCol", "itemCol"), fitted.encoder.feature_columns, strict=True)))

    @property
    def rank(self) -> int:
        return self._fitted.config["rank"]

    def _feature_columns(self) -> list[str]:
        return self._pair

    def _transform(self, dataset: DataFrame) -> DataFrame:
        strategy, name = self._cold_start, self.getPredictionCol()
        predictor = replace(self._predictor(), scores_unknown_ids=strategy == "unknown")
        scored = self._scored(dataset, {"prediction": "predictionCol"}, predictor)
        if strategy == "nan":
            return scored.withColumn(name, F.coalesce(frames.column(name), F.lit(float("nan"))))
        return scored.where(frames.column(name).isNotNull()) if strategy == "drop" else scored

    @property
    def userFactors(self) -> DataFrame:
        return self._factors(0)

    @property
    def itemFactors(self) -> DataFrame:
        return self._factors(1)

    def _factors(self, side: int) -> DataFrame:
        table = self._fitted.embeddings(self._fitted.encoder.feature_columns[side])
        fields = [("id", recommending.spark_type(table["id"].type)), ("features", ArrayType(FloatType()))]
        rows = pa.table({"id": table["id"], "features": table["vector"].cast(pa.list_(pa.float32()))}).to_pandas()
        rows["features"] = rows["features"].map(lambda vector: vector.tolist())
        return SparkSession.active().createDataFrame(rows, StructType([StructField(*field) for field in fields]))

    def recommendForAllUsers(self, numItems: int) -> DataFrame:
        return self.recommendForUserSubset(self._all(0), numItems)

    def recommendForAllItems(self, numUsers: int) -> DataFrame:
        return self.recommendForItemSubset(self._all(1), numUsers)

    def recommendForUserSubset(self, dataset: DataFrame, numItems: int) -> DataFrame:
        return _as_arrays(ByRow(self._predictor(), numItems), dataset)

    def recommendForItemSubset(self, dataset: DataFrame, numUsers: int) -> DataFrame:
        return _as_arrays(ByRow(self._predictor(), numUsers, is_reversed=True), dataset)

    def _all(self, side: int) -> DataFrame:
        ids = pa.table({"id": cast(IdColumn, self._fitted.encoder.features[side]).ids_of()})
        schema = StructType([StructField("id", recommending.spark_type(ids["id"].type))])
        return SparkSession.active().createDataFrame(ids.to_pandas(), schema).toDF(self._pair[side])


def _as_arrays(recommender: Recommender, users: DataFrame, history: Any = None, exclude: Any = None) -> DataFrame:
    own, other = recommender.columns
    found = recommending.recommend(recommender, users, history, exclude).toDF("own", "other", "rank", "score")
    ranked = F.sort_array(F.collect_list(F.struct("rank", "other", "score")))
    lists = F.transform(
        ranked, lambda pick: F.struct(pick.other.alias(other), pick.score.cast("float").alias("rating"))
    )
    return found.groupBy("own").agg(lists).toDF(own, "recommendations")


@with_accessors
class SparkTrainRecommender(_RecommenderParams, EstimatorBase, Estimator):
    """Trains a ``MatrixFactorization`` where ``ALS`` would stand. It also has the other estimators' Params."""

    _FITTED = SparkTrainRecommenderModel
    rank = param("rank", "the length of the vectors")

    def __init__(self, **params: object) -> None:
        super().__init__(**params)
        self._set_defaults()
        self._setDefault(rank="auto")

    def _task(self, dataset: DataFrame, given: dict[str, Any]) -> tuple[Any, DataFrame, dict[str, Any]]:
        _, rating, is_implicit = self._cold_start, self.getOrDefault("ratingCol"), self.getOrDefault("implicitPrefs")
        for one, other in (("maxIter", "epochs"), ("model", "rank"), ("model", "regParam")):
            if one in given and other in given:
                raise ValueError(f"Both {one} and {other} are set. Clear one of them.")
        model = given.get("model") or MatrixFactorization(
            rank=self.getOrDefault("rank"), l2=self.getOrDefault("regParam"), implicit=is_implicit
        )
        own = checks.instance("model", getattr(model, "model", model), MatrixFactorization, "a MatrixFactorization")
        arguments = {"features": self._pair, "label": None if own.implicit else rating}
        arguments |= {"epochs": given["maxIter"]} if "maxIter" in given else {}
        if own.implicit and rating and ("ratingCol" in given or rating in dataset.columns):
            require_columns(dataset.columns, [rating], "The ratingCol")
            weight = F.log1p(F.greatest(frames.column(rating), F.lit(0)) * self.getOrDefault("alpha"))
            weight = weight * frames.column(given["weightCol"]) if given.get("weightCol") else weight
            arguments["sample_weight"] = name = f"weight of {rating}"
            dataset = dataset.withColumn(name, F.when(frames.column(rating).isNotNull(), weight))
        return model, dataset, arguments


class _HistoryParams(TrainParams):
    userCol = param("userCol", "the column of users' ids, of any scalar type", TypeConverters.toString)
    itemCol = param("itemCol", "the column of items' ids, of any scalar type", TypeConverters.toString)
    orderCol = param("orderCol", "the time or number that puts a user's events in order", TypeConverters.toString)
    numItems = param("numItems", "how many items transform gives each user", TypeConverters.toInt)
    excludeHistory = param("excludeHistory", "whether a user's own items are left out", TypeConverters.toBoolean)

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(userCol="user", itemCol="item", numItems=10, excludeHistory=False)


@with_accessors
class SparkTrainHistoryRecommenderModel(ModelBase, _HistoryParams, Model):
    """``transform`` takes events, and gives a row for each user with ``recommendations`` in ``ALSModel``'s form."""

    def _transform(self, dataset: DataFrame) -> DataFrame:
        recommender = ByHistory(self._fitted.predictor, self.getOrDefault("numItems"))
        return _as_arrays(recommender, dataset, dataset, dataset if self.getOrDefault("excludeHistory") else None)


@with_accessors
class SparkTrainHistoryRecommender(EstimatorBase, _HistoryParams, Estimator):
    """Trains a ``HistoryRecommender`` on events. ``featuresCols`` names any columns that describe the item."""

    _FITTED = SparkTrainHistoryRecommenderModel

    def _task(self, dataset: DataFrame, given: dict[str, Any]) -> tuple[Any, DataFrame, dict[str, Any]]:
        model = given.get("model") or HistoryRecommender()
        checks.instance("model", getattr(model, "model", model), HistoryRecommender, "a HistoryRecommender")
        features = [self.getOrDefault("userCol"), self.getOrDefault("itemCol"), *given.get("featuresCols", ())]
        return model, dataset, {"features": features, "label": None, "order": given.get("orderCol")}
