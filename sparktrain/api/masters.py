"""Training by parameter averaging on Spark."""

from __future__ import annotations

from dataclasses import dataclass

from sparktrain import checks
from sparktrain.algorithms.averaging import auto
from sparktrain.algorithms.averaging.allreduce import Allreduce
from sparktrain.api.fit import Fitting
from sparktrain.spark.backend import SparkMaster
from sparktrain.spark.exchange.tree import TreeExchange
from sparktrain.spark.session.cluster import Cluster
from sparktrain.spark.session.shipping import Shipment
from sparktrain.spark.session.slots import SlotRequirement
from sparktrain.spark.shards.base import Shards
from sparktrain.training.loop import Exchange
from sparktrain.training.observers.listeners import takes_results
from sparktrain.training.options import TrainingOptions
from sparktrain.training.worker import Job


@dataclass(kw_only=True)
class ParameterAveragingTrainingMaster(SparkMaster, TrainingOptions):
    """Trains on the cluster where a DataFrame lives. In each round, workers train apart and are then averaged.

    ``fitted.config`` shows what each ``"auto"`` chose.

    Args:
        num_workers: How many shards are trained. It may exceed the task slots.
        batch_size: Rows in a worker's minibatch, on average over the workers.
        averaging_frequency: Minibatches that each worker takes in a round. An epoch always ends with a round.
        optimizer: The workers' optimizer.
        outer_optimizer: Applied to each round's mean change. ``SGD(learning_rate=1.0)`` is plain averaging.
        average_optimizer_state: Average the workers' optimizer state too. ``False`` restarts it in each round.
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
        exchange: How a round travels. ``"tree"`` is one Spark job for each round. With ``"allreduce"``, the workers
            stay up and average among themselves, which needs a task slot for each.
        aggregation_depth: The depth of the tree that merges the results.
        transfer_dtype: With ``"bfloat16"``, ``"allreduce"`` sends half the bytes.
        bind_address: Where ``"allreduce"`` listens: a subnet, an address, or ``"auto"`` for the route to the driver.
        port_range: The first and last port that it may listen on. By default, any free one.
        timeout: The seconds of silence after which one of its workers counts as lost.
        max_restarts: How often in a row it starts its workers again without getting further.
        repartition: Deal the rows evenly to the workers. With ``False``, the frame's partitions are the shards.
    """

    exchange: str = "tree"
    aggregation_depth: int = 2
    transfer_dtype: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("exchange", self.exchange, ["tree", "allreduce"])
        checks.one_of("transfer_dtype", self.transfer_dtype, ["float32", "bfloat16"])
        if self.transfer_dtype != "float32" and self.exchange == "tree":
            raise ValueError('transfer_dtype is for exchange="allreduce". Choose that exchange, or leave it out.')
        self.check_mesh_options()
        self.aggregation_depth = checks.whole_number("aggregation_depth", self.aggregation_depth)

    def auto_frequency(self, workers: int, steps: int, epochs: int, batch_size: int, is_sparse: bool) -> int:
        if self.exchange == "tree" or is_sparse:  # Sparse steps are cheap beside a round, which sends every weight.
            return super().auto_frequency(workers, steps, epochs, batch_size, is_sparse)
        return auto.cheap_averaging_frequency(workers, steps, epochs, batch_size)

    def _room(self, cluster: Cluster) -> SlotRequirement | None:
        return (
            None if self.exchange == "tree" else SlotRequirement(cluster, 'exchange="allreduce"', 'Use exchange="tree"')
        )

    def _exchange(self, fitting: Fitting, job: Job, shards: Shards, shipment: Shipment) -> Exchange:
        if (room := self._room(shards.cluster)) is None:
            return TreeExchange(shards, job, shipment, self.aggregation_depth)
        scheme = Allreduce(
            steps_per_epoch=job.plan.steps_per_epoch,
            is_narrow=self.transfer_dtype == "bfloat16",
            reports_means=any(map(takes_results, self.listeners)),
        )
        return self._standing(scheme, room, fitting, job, shards, shipment)
