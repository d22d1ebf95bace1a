"""Train neural networks and linear models on the Spark cluster where the data already lives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sparktrain.api.fitted_model import FittedModel
from sparktrain.api.loading import load
from sparktrain.api.parallel_wrapper import ParallelWrapper
from sparktrain.api.streaming import StreamLearner
from sparktrain.data.dataset import DataSet, MultiDataSet
from sparktrain.data.normalize import Normalizer
from sparktrain.data.shards.hold_out import ByGroup, ByTime
from sparktrain.errors import DataError, DivergenceError, TrainingError, needing
from sparktrain.models.factorization import MatrixFactorization
from sparktrain.models.history.model import HistoryRecommender
from sparktrain.models.linear import LinearRegression, LinearSVC, LogisticRegression
from sparktrain.models.mlp import MLPClassifier, MLPRegressor
from sparktrain.models.tabular.model import TabularClassifier, TabularRanker, TabularRegressor
from sparktrain.optim.adaptive import AdaGrad, Adam, AdamW, RMSProp
from sparktrain.optim.groups import ParameterGroup
from sparktrain.optim.muon import Muon
from sparktrain.optim.rprop import Rprop
from sparktrain.optim.schedules import CosineDecay, ExponentialDecay, LinearDecay, StepDecay, WarmUp
from sparktrain.optim.sgd import SGD
from sparktrain.parallel.shared_updates import SharedUpdateTrainer
from sparktrain.parallel.trainer import Trainer
from sparktrain.tracking.mlflow import MLflowCallback
from sparktrain.tracking.tensorboard import TensorBoardCallback
from sparktrain.training.observers.callbacks import Callback, CallbackContext, EarlyStopping
from sparktrain.training.observers.hooks import TrainingHook
from sparktrain.training.observers.listeners import ScoreListener, TrainingListener
from sparktrain.training.observers.records import Persistable, StatsStorageRouter, StorageMetaData
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.observers.stats_storage import StatsStorage
from sparktrain.training.result import ParameterAveragingTrainingResult
from sparktrain.veles.full_batch import FullBatchLoader, LoaderMSEMixin
from sparktrain.veles.loader import Loader
from sparktrain.version import VERSION

if TYPE_CHECKING:
    from sparktrain.api.masters import ParameterAveragingTrainingMaster

__version__ = VERSION
__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "AdamW",
    "ByGroup",
    "ByTime",
    "Callback",
    "CallbackContext",
    "CosineDecay",
    "DataError",
    "DataSet",
    "DivergenceError",
    "EarlyStopping",
    "ExponentialDecay",
    "FittedModel",
    "FullBatchLoader",
    "HistoryRecommender",
    "LinearDecay",
    "LinearRegression",
    "LinearSVC",
    "Loader",
    "LoaderMSEMixin",
    "LogisticRegression",
    "MLPClassifier",
    "MLPRegressor",
    "MLflowCallback",
    "MatrixFactorization",
    "MultiDataSet",
    "Muon",
    "Normalizer",
    "ParallelWrapper",
    "ParameterAveragingTrainingMaster",
    "ParameterAveragingTrainingResult",
    "ParameterGroup",
    "Persistable",
    "RMSProp",
    "Rprop",
    "ScoreListener",
    "SharedUpdateTrainer",
    "SparkTrainingStats",
    "StatsStorage",
    "StatsStorageRouter",
    "StepDecay",
    "StorageMetaData",
    "StreamLearner",
    "TabularClassifier",
    "TabularRanker",
    "TabularRegressor",
    "TensorBoardCallback",
    "Trainer",
    "TrainingError",
    "TrainingHook",
    "TrainingListener",
    "WarmUp",
    "load",
]


def __getattr__(name: str) -> Any:
    """Import pyspark only when it is needed, so that a saved model serves without it."""
    if name != "ParameterAveragingTrainingMaster":
        raise AttributeError(f"module 'sparktrain' has no attribute {name!r}")
    with needing("pyspark", "Training"):
        from sparktrain.api.masters import ParameterAveragingTrainingMaster
    return ParameterAveragingTrainingMaster
