"""Spark's side of a fit: it checks the executors, turns a DataFrame into shards, and cleans up after them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame

from sparktrain.algorithms.averaging.algorithm import Averaging
from sparktrain.algorithms.averaging.allreduce import Allreduce
from sparktrain.algorithms.peers import Part, PeerAlgorithm
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.schema import require_like_training
from sparktrain.data.shards.chunks import Chunker, Contents
from sparktrain.data.shards.hold_out import Findings, HoldOut
from sparktrain.data.shards.shard import Shard
from sparktrain.mesh.options import MeshOptions
from sparktrain.models.base import Model
from sparktrain.spark import frames, tasks
from sparktrain.spark.exchange.fallback import FallbackExchange
from sparktrain.spark.exchange.tree import TreeExchange
from sparktrain.spark.session import capacity
from sparktrain.spark.session.detect import cluster_of, shard_classes
from sparktrain.spark.session.shipping import Shipment
from sparktrain.spark.session.slots import SlotRequirement
from sparktrain.spark.shards.merge_tree import Tree
from sparktrain.training.loop import Exchange
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.options import FitOptions
from sparktrain.training.worker import Job

if TYPE_CHECKING:
    from sparktrain.spark.exchange.barrier import BarrierExchange

_FEWEST_ROUNDS_TO_MEET = 16
logger = logging.getLogger("sparktrain")
R = TypeVar("R")


class SparkBackend:
    """Runs a fit's workers as Spark tasks. ``barrier`` is given if they must all run at once."""

    def __init__(self, frame: DataFrame, options: FitOptions, barrier: SlotRequirement | None) -> None:
        frames.require_batch_frame("The training data", frame)
        self._frame, self._options, self._barrier = frame, options, barrier
        self._cluster, self._cleanup = cluster_of(frame.sparkSession), ExitStack()
        self._ingested_class, self._shards_class = shard_classes(frame.sparkSession)
        self._validation: DataFrame | None = None
        self.time_zone = frame.sparkSession.conf.get("spark.sql.session.timeZone") or "UTC"

    def schema(self, columns: Sequence[str] | None) -> pa.Schema:
        return frames.arrow_schema(self._frame)

    def add_validation(self, encoder: Encoder, frame: DataFrame) -> None:
        frames.require_batch_frame("validation, unless it is a fraction,", frame)
        schema, self._validation = frames.arrow_schema(frame), frame
        require_like_training(encoder.for_columns(schema.names), schema, "the validation frame", labelled=True)

    @contextmanager
    def running(self, run_id: str, stats: SparkTrainingStats) -> Iterator[None]:
        self._run_id, self._stats = run_id, stats
        with tasks.readable_errors(), self._cleanup, self._cluster.own_jobs(run_id):
            yield

    def prepare_workers(
        self, model: Model, users_objects: Mapping[str, object], kernels: str
    ) -> tuple[int, str | None]:
        options = self._options
        least = options.num_workers if options.repartition and options.num_workers != "auto" else 1
        if self._barrier:
            self._barrier.require(self._cluster, least)
        with self._stats.timed("check_executors"):
            self._shipment = Shipment(self._cluster)
            # A module's libraries load while the rows are read, and ``check_model`` does the rest.
            if model.is_users_code and self._cluster.can_preload:
                obstacle = self._shipment.check(users_objects, kernels, model.without_weights())
            else:
                obstacle = self._shipment.check({"The model": model.without_weights(), **users_objects}, kernels)
        self._is_compiled = kernels != "numpy" and obstacle is None
        self._most_workers = capacity.auto_workers(self._cluster, None)  # The check has waited for an executor.
        if self._barrier and options.repartition and options.num_workers == "auto":
            wanted = min(self._most_workers, capacity.requested_slots(self._cluster) or 1)
            self._most_workers = self._barrier.require(
                self._cluster, int(wanted) if capacity.is_granted(self._cluster) else 1
            )
        return self._most_workers, obstacle

    def workers_for(self, rows: int) -> int:
        return self._most_workers if self._barrier else capacity.auto_workers(self._cluster, rows)

    def ingest(self, chunker: Chunker) -> tuple[Findings, int]:
        encoder = chunker.encoder.with_function(None).with_loss(None)  # Rows stay raw until they are filled in.
        self._ingested = self._ingested_class(
            self._cluster,
            replace(chunker, encoder=encoder),
            self._frame,
            self._validation,
            keeps_order=not self._options.shuffle_limit,
            is_compiled=self._is_compiled,
        )
        self._cleanup.callback(_quietly, self._ingested.close)
        return self._ingested.read(), self._ingested.shards

    def scan(self, hold_out: HoldOut | None) -> Findings:
        return self._ingested.scan(hold_out)

    def check_model(self, model: Model) -> None:
        if model.is_users_code:
            self._shipment.check({"The model": model.without_weights()})

    def fill(self, encoder: Encoder, hold_out: HoldOut | None, workers: int) -> list[Contents]:
        if encoder.preprocessed:
            encoder = encoder.with_function(self._shipment.wrap(encoder.preprocessed.function))
        self._shards = self._shards_class(self._ingested, workers, encoder.with_loss(None), hold_out, self._run_id)
        self._cleanup.callback(_quietly, self._shards.close)
        return self._shards.fill()

    def aggregate(self, task: Callable[[int, Mapping[str, Shard]], R], merge: Callable[[R, R], R], empty: R) -> R:
        return self._shards.aggregate(task, empty, merge, Tree(depth=2))

    def tree_exchange(self, job: Job, algorithm: Averaging, depth: int) -> Exchange:
        exchange = TreeExchange(self._shards, job, algorithm, self._shipment, depth)
        self._cleanup.callback(_quietly, exchange.close)
        return exchange

    def auto_exchange(
        self, job: Job, algorithm: Allreduce, options: MeshOptions, slots: SlotRequirement, depth: int
    ) -> Exchange:
        """Choose allreduce, with the tree as its fallback, where it pays and can run. Otherwise choose the tree.

        Allreduce pays once a fit has a few rounds or a large model. Speculation shows a wish not to wait for slow
        workers.
        """
        cluster, workers = self._cluster, len(self._shards.workers)
        tree = partial(self.tree_exchange, job, algorithm.averaging, depth)
        speculates = (cluster.setting("spark.speculation") or "").lower() == "true"
        is_exact = algorithm.averaging.transfer.is_exact
        pays = workers > 1 and (job.schedule.total_rounds >= _FEWEST_ROUNDS_TO_MEET or not is_exact)
        if speculates or not (pays and slots.is_met(cluster, workers)):
            return tree()
        self._barrier = slots
        barrier = self.barrier_exchange(job, algorithm, options)
        return FallbackExchange(barrier, barrier.meet, tree)

    def barrier_exchange(self, job: Job, algorithm: PeerAlgorithm[Part], options: MeshOptions) -> BarrierExchange[Part]:
        from sparktrain.spark.exchange.barrier import BarrierExchange  # A Connect client may have no RDDs to import.
        from sparktrain.spark.shards.classic import RddShards

        assert self._barrier and isinstance(self._shards, RddShards)
        exchange = BarrierExchange(self._shards, job, algorithm, self._shipment, options, self._stats, self._barrier)
        self._cleanup.callback(_quietly, exchange.close)
        return exchange


def _quietly(close: Callable[[], None]) -> None:
    """Call ``close`` and only log its failure, which must cost neither the model nor the fit's own error."""
    try:
        close()
    except Exception as error:
        logger.warning("A fit's data stays on the cluster until the session ends, as removing it failed: %s", error)
