"""The two ways to train on Spark. Each joins an algorithm's options to an exchange."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import DataFrame

from sparktrain import checks
from sparktrain.algorithms.averaging import frequency
from sparktrain.algorithms.averaging.algorithm import Averaging
from sparktrain.algorithms.averaging.allreduce import Allreduce
from sparktrain.algorithms.averaging.options import AveragingOptions
from sparktrain.algorithms.averaging.transfer import CODECS, Transfer
from sparktrain.algorithms.base import A, AlgorithmOptions, Problem
from sparktrain.algorithms.parameter_server.algorithm import ParameterServer
from sparktrain.algorithms.parameter_server.options import ServerOptions
from sparktrain.api.fit import fit
from sparktrain.api.fitted_model import FittedModel
from sparktrain.api.request import Request
from sparktrain.checks import Auto
from sparktrain.data.encoding.encoder import ClassWeight
from sparktrain.data.encoding.schema import ColumnOptions, HashFeatures, NamedColumns, Names
from sparktrain.data.normalize import Normalizer
from sparktrain.data.shards.hold_out import ByGroup, ByTime
from sparktrain.errors import Advice, option
from sparktrain.mesh.options import MeshOptions
from sparktrain.models.base import Model
from sparktrain.spark.backend import SparkBackend
from sparktrain.spark.session.slots import SlotRequirement
from sparktrain.training.loop import Exchange
from sparktrain.training.observers.listeners import takes_results
from sparktrain.training.own_metrics import OwnMetrics
from sparktrain.training.worker import Job

_ALLREDUCE = option("exchange", "allreduce")


@dataclass(kw_only=True)
class SparkMaster(MeshOptions, AlgorithmOptions[A]):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_mesh_options()

    @abstractmethod
    def _barrier(self) -> SlotRequirement | None:
        """Return what the workers need of the session, if they must all run at once."""

    @abstractmethod
    def _exchange(self, backend: SparkBackend, job: Job, algorithm: A) -> Exchange: ...

    def fit(
        self,
        model: Model | FittedModel,
        df: DataFrame,
        *,
        features: Names | NamedColumns | None = None,
        label: Names | NamedColumns | None = "label",
        sample_weight: str | None = None,
        class_weight: ClassWeight = None,
        validation: DataFrame | float | ByGroup | ByTime | None = None,
        epochs: int | Auto = "auto",
        normalize: str | Normalizer = "auto",
        normalize_target: str | Normalizer = "auto",
        categorical: Names | None = None,
        hash_features: HashFeatures = None,
        exposure: str | None = None,
        query: str | None = None,
        order: str | None = None,
        metrics: OwnMetrics | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> FittedModel:
        """Train ``model`` on ``df``, whose query runs once.

        Args:
            model: What to train. A fitted model is trained further, with its own columns and encoding, to
                which new categories and ids are added.
            features: A column or a list of them. By default, all but the label and the weights. For a
                ``TorchModel``, a dict from input names to columns gives tensors that keep their types and shapes.
            label: The column to predict. A regression may have several, and a ``TorchModel`` a dict by output.
                Implicit pairs and events have ``None``.
            sample_weight: A column of weights that are not negative.
            class_weight: ``"balanced"``, or a dict from label to weight. It multiplies the sample weights.
            validation: The rows that are scored after each epoch: a frame, a fraction to hold out, or a ``ByGroup`` or
                ``ByTime``. By default there are none, but a network for tables holds out a tenth.
            epochs: Passes over the training rows.
            normalize: How numbers are scaled: ``"auto"``, ``"none"``, ``"standard"`` or another normalizer.
            normalize_target: The same for a regression's targets. Results are always in their own units.
            categorical: Columns whose numbers are codes and not amounts. Strings are always categories.
            hash_features: Columns of text or of very many values: their names, a dict from name to the number of
                buckets, or one number of buckets for all string columns that are not in ``categorical``.
            exposure: A column that the mean is in proportion to, under a Poisson, gamma or Tweedie loss.
            query: For a ``TabularRanker``, the column whose rows of equal values compete. It is no feature unless
                ``features`` names it.
            order: For a ``HistoryRecommender``, the date, timestamp or number that puts a user's events in order.
            metrics: Your own, by name, for the validation rows. See ``FittedModel.evaluate``.
            checkpoint_dir: A folder for checkpoints: a path on the driver, or a URI that Spark can write.
            resume: Go on from the latest whole checkpoint there. With none, the fit starts afresh.

        Raises:
            DataError: Before the first round, when a column is missing or holds something unusable.
            TrainingError: When code fails on the executors, or the model is too large for the driver.
            DivergenceError: When a round gives NaN or infinity. Its ``last_good`` is the model before that round.
        """
        options = replace(self)  # Checks options that were assigned since, and keeps later changes out of this fit.
        backend = SparkBackend(df, options, options._barrier())
        columns = ColumnOptions(
            features=features,
            label=label,
            sample_weight=sample_weight,
            class_weight=class_weight,
            normalize=normalize,
            normalize_target=normalize_target,
            categorical=categorical,
            hash_features=hash_features,
            exposure=exposure,
            query=query,
            order=order,
        )
        request = Request(options, model, columns, validation, epochs, checkpoint_dir, resume, metrics)
        return fit(request, backend, partial(options._exchange, backend))


@dataclass(kw_only=True)
class ParameterAveragingTrainingMaster(SparkMaster[Averaging], AveragingOptions):
    """Trains on the cluster where a DataFrame lives. In each round, workers train apart and are then averaged.

    ``fitted.config`` shows what each ``"auto"`` chose.

    Args:
        num_workers: How many shards are trained. It may exceed the task slots.
        batch_size: Rows in a worker's minibatch, on average over the workers.
        averaging_frequency: Minibatches that each worker takes in a round. An epoch always ends with a round.
        optimizer: The workers' optimizer.
        outer_optimizer: Applied to each round's mean change. ``SGD(learning_rate=1.0)`` is plain averaging.
        average_optimizer_state: Average the workers' optimizer state too. ``False`` restarts it in each round.
        row_learning_rate: The rate of the AdaGrad that trains row tables, such as embeddings of ids.
        rollback: Run a round that made the loss much worse again, at a lower rate. By default, only with the automatic
            optimizer.
        prior_bias: Start a classifier's output at the classes' log-odds, and keep an MLP from memorizing a rare
            class. By default, only with the automatic optimizer.
        num_shards: How many parts the rows are divided into, which the workers then share. By default, one for each
            worker or task slot.
        shuffle_limit: How many epochs shuffle each shard anew. 0 keeps the rows' order.
        train_ratio: The fraction of its shuffled rows that a worker uses in each epoch.
        seed: With the same input partitions and number of workers, it reproduces the model.
        hooks: ``TrainingHook`` objects, run in this order around each step.
        listeners: ``TrainingListener`` objects.
        callbacks: ``Callback`` objects, such as ``EarlyStopping``. They run on the driver between rounds.
        checkpoint_every: Rounds or a ``timedelta`` between checkpoints, when ``fit`` has a ``checkpoint_dir``.
        keep_checkpoints: How many of the latest checkpoints are kept.
        router: Gets the listeners' records on the driver. By default each fit has a new ``StatsStorage``.
        collect_training_stats: Keep the timings in ``fitted.stats``.
        progress: Show a progress bar or, without a terminal, a line for each epoch.
        kernels: By default, the hot loops run compiled if every executor has Numba. ``"numba"`` insists on that, and
            ``"numpy"`` gives the same model more slowly.
        exchange: How a round travels. ``"tree"`` is one Spark job for each round. With ``"allreduce"``, the workers
            stay up and average among themselves, which needs a task slot for each. ``"auto"`` takes that where it can.
        aggregation_depth: The depth of the tree that merges the results.
        transfer_dtype: ``"bfloat16"`` sends half the bytes of ``"float32"``, and ``"int8"`` about a fifth, which can
            cost accuracy. ``"auto"`` is ``"float32"``, or what a resumed checkpoint used.
        bind_address: Where ``"allreduce"`` listens: a subnet, an address, or ``"auto"`` for the route to the driver.
        port_range: The first and last port that it may listen on. By default, any free one.
        timeout: The seconds of silence after which one of its workers counts as lost, and that it waits for executors.
        max_restarts: How often in a row it starts its workers again without getting further.
        repartition: Deal the rows evenly to the workers. With ``False``, the frame's partitions are the shards.

    Example:
        >>> rows = spark.createDataFrame([(1, "low"), (2, "low"), (8, "high"), (9, "high")] * 25, ["x", "label"])
        >>> master = st.ParameterAveragingTrainingMaster(num_workers=2, seed=0)
        >>> fitted = master.fit(st.LogisticRegression(), rows, label="label", epochs=3)
        >>> fitted.predict({"x": [3, 7]}).tolist()
        ['low', 'high']
    """

    exchange: str = "tree"
    aggregation_depth: int = 2
    transfer_dtype: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("exchange", self.exchange, ["tree", "allreduce", "auto"])
        checks.one_of("transfer_dtype", self.transfer_dtype, ["auto", *CODECS])
        self.aggregation_depth = checks.whole_number("aggregation_depth", self.aggregation_depth)

    def resumed(self, config: Mapping[str, Any]) -> ParameterAveragingTrainingMaster:
        kept = config.get("transfer_dtype", "float32")
        return replace(self, transfer_dtype=kept) if self.transfer_dtype == "auto" else self

    def plan(self, problem: Problem) -> Averaging:
        planned, dtype = super().plan(problem), "float32" if self.transfer_dtype == "auto" else self.transfer_dtype
        rules = planned.optimizer, planned.outer_optimizer, planned.schedule
        return replace(planned, transfer=Transfer.of(dtype, *rules, sends_state=self.average_optimizer_state))

    def auto_frequency(self, workers: int, steps: int, epochs: int, batch_size: int, is_sparse: bool) -> int:
        # Sparse steps are cheap beside a round, which sends every weight.
        if self.exchange != "allreduce" or is_sparse:
            return super().auto_frequency(workers, steps, epochs, batch_size, is_sparse)
        return frequency.for_cheap_rounds(workers, steps, epochs, batch_size)

    def _barrier(self) -> SlotRequirement | None:
        return self._slots if self.exchange == "allreduce" else None

    @property
    def _slots(self) -> SlotRequirement:
        return SlotRequirement(_ALLREDUCE, option("exchange", "tree"), self.timeout)

    def _exchange(self, backend: SparkBackend, job: Job, algorithm: Averaging) -> Exchange:
        if self.exchange == "tree":
            return backend.tree_exchange(job, algorithm, self.aggregation_depth)
        allreduce = Allreduce(averaging=algorithm, reports_means=any(map(takes_results, self.listeners)))
        if self.exchange == "auto":
            return backend.auto_exchange(job, allreduce, self, self._slots, self.aggregation_depth)
        return backend.barrier_exchange(job, allreduce, self)


@dataclass(kw_only=True)
class ParameterServerTrainingMaster(SparkMaster[ParameterServer], ServerOptions):
    """Trains a linear model on up to 2³¹ - 1 sparse features. A step moves only the weights that its rows touch.

    The servers live in the workers' tasks, so it needs a task slot for each worker and none for the servers. It also
    takes the options of ``ParameterAveragingTrainingMaster`` that are not about averaging.

    Args:
        num_workers: How many shards are trained, at most one for each task slot.
        num_servers: Among how many updaters the keys are divided. By default, one for each worker.
        batch_size: Rows that each worker adds to a step, on average over the workers.
        updater: The ``ModelUpdater`` of which each server gets a copy.
        sharding: ``"hash"`` spreads popular keys over the servers, and ``"range"`` gives each a stretch of keys.
        steps_per_round: The steps between two chances for a callback or a checkpoint. It does not change the model.

    Example:
        >>> from sparktrain.paramserver import FTRL, ParameterServerTrainingMaster
        >>> rows = spark.createDataFrame([("a free prize", "spam"), ("lunch at noon?", "ham")] * 50, ["text", "label"])
        >>> master = ParameterServerTrainingMaster(updater=FTRL(alpha=0.5), seed=0)
        >>> fitted = master.fit(st.LogisticRegression(), rows, hash_features=2**30, epochs=2)
        >>> fitted.predict({"text": ["your prize", "lunch today"]}).tolist()
        ['spam', 'ham']
    """

    def _barrier(self) -> SlotRequirement:
        python = 'ParameterAveragingTrainingMaster, whose "tree" exchange runs anywhere'
        return SlotRequirement(
            "The parameter server", Advice(python, "--exchange tree, which runs anywhere"), self.timeout
        )

    def _exchange(self, backend: SparkBackend, job: Job, algorithm: ParameterServer) -> Exchange:
        return backend.barrier_exchange(job, algorithm, self)
