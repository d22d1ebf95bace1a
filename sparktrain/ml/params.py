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


def _param(name: str, doc: str, converter: Callable[[object], object] = packed) -> Param[Any]:
    return Param(Params._dummy(), name, doc, typeConverter=converter)


class TrainParams(HasLabelCol, HasFeaturesCol, HasPredictionCol, HasWeightCol, HasValidationIndicatorCol, HasSeed):
    model = _param("model", "the sparktrain model to train, or a fitted one to train further")
    hiddenLayers = _param(
        "hiddenLayers", "an MLP's hidden layer sizes, in place of model; none gives a linear model", _To.toListInt
    )
    featuresCols = _param("featuresCols", "raw feature columns, in place of featuresCol", _To.toListString)
    epochs = _param("epochs", "passes over the training rows")
    batchSize = _param("batchSize", "rows in a worker's minibatch")
    learningRate = _param(
        "learningRate", "a constant rate for the optimizer, which is Adam unless one is set", _To.toFloat
    )
    numWorkers = _param("numWorkers", "how many shards are trained")
    averagingFrequency = _param("averagingFrequency", "minibatches that each worker takes in a round")
    optimizer = _param("optimizer", "the workers' optimizer")
    outerOptimizer = _param("outerOptimizer", "applied to each round's mean change")
    averageOptimizerState = _param(
        "averageOptimizerState", "whether the optimizer's state is averaged too", _To.toBoolean
    )
    exchange = _param("exchange", "how a round travels: tree or allreduce", _To.toString)
    aggregationDepth = _param("aggregationDepth", "the depth of the tree that merges results", _To.toInt)
    transferDtype = _param("transferDtype", "float32, or bfloat16 to halve allreduce's traffic", _To.toString)
    updater = _param("updater", "a ModelUpdater, or auto; setting it trains through a parameter server")
    numServers = _param("numServers", "how many parameter servers; setting it trains through them")
    sharding = _param("sharding", "how keys are divided among the servers: hash or range", _To.toString)
    stepsPerRound = _param("stepsPerRound", "the parameter server's steps between callbacks", _To.toInt)
    bindAddress = _param("bindAddress", "the subnet or address on which workers listen", _To.toString)
    portRange = _param("portRange", "the first and last port on which workers listen", _To.toListInt)
    timeout = _param("timeout", "seconds of silence after which a worker is lost", _To.toFloat)
    maxRestarts = _param("maxRestarts", "restarts of the workers in a row", _To.toInt)
    repartition = _param("repartition", "whether rows are dealt evenly to the workers", _To.toBoolean)
    shuffleLimit = _param("shuffleLimit", "how many epochs shuffle anew", _To.toInt)
    trainRatio = _param("trainRatio", "the fraction of its rows that a worker uses in an epoch", _To.toFloat)
    validationFraction = _param(
        "validationFraction", "the fraction of rows to hold out, in place of validationIndicatorCol", _To.toFloat
    )
    normalize = _param("normalize", "how numbers are scaled")
    normalizeTarget = _param("normalizeTarget", "how a regression's targets are scaled")
    categorical = _param("categorical", "columns whose numbers are codes", _To.toListString)
    hashFeatures = _param("hashFeatures", "columns to hash, or their buckets")
    classWeight = _param("classWeight", "balanced, or a dict from label to weight")
    exposure = _param("exposure", "a column that a Poisson, gamma or Tweedie mean is in proportion to", _To.toString)
    metrics = _param("metrics", "your own, by name, for the validation rows")
    hooks = _param("hooks", "TrainingHooks, which run around each step")
    listeners = _param("listeners", "TrainingListeners")
    callbacks = _param("callbacks", "Callbacks, such as EarlyStopping")
    checkpointDir = _param("checkpointDir", "a folder for this one fit's checkpoints", _To.toString)
    resume = _param("resume", "whether to go on from the latest checkpoint", _To.toBoolean)
    checkpointEvery = _param("checkpointEvery", "rounds or a timedelta between checkpoints")
    keepCheckpoints = _param("keepCheckpoints", "how many checkpoints are kept", _To.toInt)
    collectTrainingStats = _param("collectTrainingStats", "whether timings are kept", _To.toBoolean)
    progress = _param("progress", "whether progress is shown", _To.toBoolean)

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(seed=0)  # Spark's own is the hash of the class name, which differs between processes.

    def setParams(self: P, **values: object) -> P:
        """Set Params by name. ``None`` clears one."""
        for name, value in values.items():
            if not self.hasParam(name):
                known = [each.name for each in self.params]
                hint = checks.closest(name.replace("_", ""), known)
                raise TypeError(f"{type(self).__name__} has no Param {name!r}.{hint}")
            self.clear(self.getParam(name)) if value is None else self._set(**{name: value})
        return self

    def getOrDefault(self, param: str | Param) -> Any:
        value = super().getOrDefault(param)
        return value.unpacked(param if isinstance(param, str) else param.name) if isinstance(value, Packed) else value

    def explainParam(self, param: str | Param) -> str:
        """It never unpickles."""
        param = self._resolveParam(param)
        maps = {"default": self._defaultParamMap, "current": self._paramMap}
        values = [f"{name}: {each[param]}" for name, each in maps.items() if param in each]
        return f"{param.name}: {param.doc} ({', '.join(values) or 'undefined'})"


def with_accessors(cls: C) -> C:
    """Give each Param its ``getX`` and ``setX``, and have saved pipelines name the class by its public path."""
    for name in dir(cls):
        if isinstance(param := getattr(cls, name, None), Param):
            for verb, method in _accessors(name).items():
                method.__name__ = f"{verb}{name[0].upper()}{name[1:]}"
                method.__doc__ = f"{verb.title()}s {name}: {param.doc}"
                if not hasattr(cls, method.__name__):
                    setattr(cls, method.__name__, method)
    cls.__module__ = "sparktrain.ml"
    return cls


def _accessors(name: str) -> dict[str, Callable[..., object]]:
    return {
        "get": lambda self: self.getOrDefault(name) if self.isDefined(name) else None,
        "set": lambda self, value: self.setParams(**{name: value}),
    }
