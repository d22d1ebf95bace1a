"""Estimators for ``pyspark.ml`` pipelines."""

from sparktrain.errors import needing

with needing("pyspark", "Training"):
    from sparktrain.ml.estimators import SparkTrainClassifier, SparkTrainRegressor
    from sparktrain.ml.models import SparkTrainClassifierModel, SparkTrainRegressorModel, TrainingSummary

__all__ = [
    "SparkTrainClassifier",
    "SparkTrainClassifierModel",
    "SparkTrainRegressor",
    "SparkTrainRegressorModel",
    "TrainingSummary",
]
