"""The Params that the estimators and their models share. One that is not set leaves the master's own default."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import (
    HasFeaturesCol,
    HasLabelCol,
    HasPredictionCol,
    HasSeed,
    HasValidationIndicatorCol,
    HasWeightCol,
)

from sparktrain import checks
from sparktrain.ml.packed import Packed, packed

C = TypeVar("C", bound=type)
P = TypeVar("P", bound="TrainParams")
_To = TypeConverters
PARAMS_VERSION = {"paramsVersion": 2}  # Part of each saved stage's metadata.


def param(name: str, doc: str, converter: Callable[[object], object] = packed) -> Param[Any]:
    return Param(Params._dummy(), name, doc, typeConverter=converter)


class TrainParams(HasLabelCol, HasFeaturesCol, HasPredictionCol, HasWeightCol, HasValidationIndicatorCol, HasSeed):
    model = param(
        "model", "a sparktrain model or a fitted one; by default the network for tables with featuresCols, else an MLP"
    )
    hiddenLayers = param(
        "hiddenLayers", "an MLP's hidden layer sizes, in place of model; none gives a linear model", _To.toListInt
    )
    featuresCols = param("featuresCols", "raw feature columns, in place of featuresCol", _To.toListString)
    epochs = param("epochs", "passes over the training rows")
    batchSize = param("batchSize", "rows in a worker's minibatch")
    learningRate = param(
        "learningRate", "a constant rate for the optimizer, which is Adam unless one is set", _To.toFloat
    )
    numWorkers = param("numWorkers", "how many shards are trained")
    averagingFrequency = param("averagingFrequency", "minibatches that each worker takes in a round")
    optimizer = param("optimizer", "the workers' optimizer")
    outerOptimizer = param("outerOptimizer", "applied to each round's mean change")
    averageOptimizerState = param(
        "averageOptimizerState", "whether the optimizer's state is averaged too", _To.toBoolean
    )
    rowLearningRate = param("rowLearningRate", "the rate that trains row tables, such as embeddings of ids")
    exchange = param("exchange", "how a round travels: tree, allreduce or auto", _To.toString)
    aggregationDepth = param("aggregationDepth", "the depth of the tree that merges results", _To.toInt)
    transferDtype = param("transferDtype", "auto, float32, bfloat16 or int8", _To.toString)
    updater = param("updater", "a ModelUpdater, or auto; setting it trains through a parameter server")
    numServers = param("numServers", "how many parameter servers; setting it trains through them")
    sharding = param("sharding", "how keys are divided among the servers: hash or range", _To.toString)
    stepsPerRound = param("stepsPerRound", "the parameter server's steps between callbacks", _To.toInt)
    bindAddress = param("bindAddress", "the subnet or address on which workers listen", _To.toString)
    portRange = param("portRange", "the first and last port on which workers listen", _To.toListInt)
    timeout = param("timeout", "seconds of silence after which a worker is lost", _To.toFloat)
    maxRestarts = param("maxRestarts", "restarts of the workers in a row", _To.toInt)
    repartition = param("repartition", "whether rows are dealt evenly to the workers", _To.toBoolean)
    shuffleLimit = param("shuffleLimit", "how many epochs shuffle anew", _To.toInt)
    trainRatio = param("trainRatio", "the fraction of its rows that a worker uses in an epoch", _To.toFloat)
    validationFraction = param(
        "validationFraction", "the fraction of rows to hold out, in place of validationIndicatorCol", _To.toFloat
    )
    validation = param("validation", "a ByGroup or a ByTime, in place of validationFraction")
    normalize = param("normalize", "how numbers are scaled")
    normalizeTarget = param("normalizeTarget", "how a regression's targets are scaled")
    categorical = param("categorical", "columns whose numbers are codes", _To.toListString)
    hashFeatures = param("hashFeatures", "columns to hash, or their buckets")
    classWeight = param("classWeight", "balanced, or a dict from label to weight")
    exposure = param("exposure", "a column that a Poisson, gamma or Tweedie mean is in proportion to", _To.toString)
    metrics = param("metrics", "your own, by name, for the validation rows")
    hooks = param("hooks", "TrainingHooks, which run around each step")
    listeners = param("listeners", "TrainingListeners")
    callbacks = param("callbacks", "Callbacks, such as EarlyStopping")
    checkpointDir = param("checkpointDir", "a folder for this one fit's checkpoints", _To.toString)
    resume = param("resume", "whether to go on from the latest checkpoint", _To.toBoolean)
    checkpointEvery = param("checkpointEvery", "rounds or a timedelta between checkpoints")
    keepCheckpoints = param("keepCheckpoints", "how many checkpoints are kept", _To.toInt)
    collectTrainingStats = param("collectTrainingStats", "whether timings are kept", _To.toBoolean)
    progress = param("progress", "whether progress is shown", _To.toBoolean)

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(seed=0)  # Spark's own is the hash of the class name, which differs between processes.

    def setParams(self: P, **values: object) -> P:
        """Set Params by name. ``None`` clears one."""
        for name, value in values.items():
            if not self.hasParam(name):
                known = [declared.name for declared in self.params]
                hint = checks.closest(name.replace("_", ""), known)
                raise TypeError(f"{type(self).__name__} has no Param {name!r}.{hint}")
            self.clear(self.getParam(name)) if value is None else self._set(**{name: value})
        return self

    def getOrDefault(self, param: str | Param) -> Any:
        value = super().getOrDefault(param)
        return value.unpacked(param if isinstance(param, str) else param.name) if isinstance(value, Packed) else value

    def explainParam(self, param: str | Param) -> str:
        """Describe a Param as Spark does, but without unpickling its value."""
        param = self._resolveParam(param)
        maps = {"default": self._defaultParamMap, "current": self._paramMap}
        values = [f"{name}: {by_param[param]}" for name, by_param in maps.items() if param in by_param]
        return f"{param.name}: {param.doc} ({', '.join(values) or 'undefined'})"


class RankerParams(Params):
    queryCol = param("queryCol", "the column whose rows of equal values compete", _To.toString)


def with_accessors(cls: C) -> C:
    """Give each Param its ``getX`` and ``setX``, and have saved pipelines name the class by its public path."""
    for name in dir(cls):
        if isinstance(own := getattr(cls, name, None), Param):
            for verb, method in _accessors(name).items():
                method.__name__ = f"{verb}{name[0].upper()}{name[1:]}"
                method.__doc__ = f"{verb.title()}s {name}: {own.doc}"
                if not hasattr(cls, method.__name__):
                    setattr(cls, method.__name__, method)
    cls.__module__ = "sparktrain.ml"
    return cls


def _accessors(name: str) -> dict[str, Callable[..., object]]:
    return {
        "get": lambda self: self.getOrDefault(name) if self.isDefined(name) else None,
        "set": lambda self, value: self.setParams(**{name: value}),
    }
