"""Estimators for ``pyspark.ml`` pipelines."""

from sparktrain.errors import needing

with needing("pyspark", "Training"):
    from sparktrain.ml.estimators import SparkTrainClassifier, SparkTrainRanker, SparkTrainRegressor
    from sparktrain.ml.models import (
        SparkTrainClassifierModel,
        SparkTrainRankerModel,
        SparkTrainRegressorModel,
        TrainingSummary,
    )
    from sparktrain.ml.recommender import (
        SparkTrainHistoryRecommender,
        SparkTrainHistoryRecommenderModel,
        SparkTrainRecommender,
        SparkTrainRecommenderModel,
    )

__all__ = [
    "SparkTrainClassifier",
    "SparkTrainClassifierModel",
    "SparkTrainHistoryRecommender",
    "SparkTrainHistoryRecommenderModel",
    "SparkTrainRanker",
    "SparkTrainRankerModel",
    "SparkTrainRecommender",
    "SparkTrainRecommenderModel",
    "SparkTrainRegressor",
    "SparkTrainRegressorModel",
    "TrainingSummary",
]
