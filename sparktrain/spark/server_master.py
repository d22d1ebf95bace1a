"""Training through a parameter server on Spark."""

from __future__ import annotations

from dataclasses import dataclass

from sparktrain.algorithms.parameter_server.algorithm import ServerFitting
from sparktrain.algorithms.parameter_server.options import ServerOptions
from sparktrain.api.fit import Fitting
from sparktrain.spark.backend import SparkMaster
from sparktrain.spark.session.cluster import Cluster
from sparktrain.spark.session.shipping import Shipment
from sparktrain.spark.session.slots import SlotRequirement
from sparktrain.spark.shards.base import Shards
from sparktrain.training.loop import Exchange
from sparktrain.training.worker import Job


@dataclass(kw_only=True)
class ParameterServerTrainingMaster(SparkMaster, ServerOptions):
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
    """

    _FITTING = ServerFitting

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_mesh_options()

    def _room(self, cluster: Cluster) -> SlotRequirement:
        remedy = 'Use ParameterAveragingTrainingMaster, whose "tree" exchange runs anywhere'
        return SlotRequirement(cluster, "The parameter server", remedy)

    def _exchange(self, fitting: Fitting, job: Job, shards: Shards, shipment: Shipment) -> Exchange:
        assert isinstance(fitting, ServerFitting)
        return self._standing(fitting.scheme(), self._room(shards.cluster), fitting, job, shards, shipment)
