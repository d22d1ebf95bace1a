"""The tree exchange: each round is one Spark job of broadcast, ``mapPartitions`` and a tree of merges."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from sparktrain.algorithms.averaging.algorithm import Averaging
from sparktrain.algorithms.averaging.transfer import PackedResult, PackedState, Transfer
from sparktrain.data.shards.shard import Shard
from sparktrain.spark import tasks
from sparktrain.spark.exchange.table_files import TableUpdate
from sparktrain.spark.parcels import Pickled
from sparktrain.spark.session.cluster import Shared
from sparktrain.spark.session.shipping import Shipment
from sparktrain.spark.shards.base import Shards
from sparktrain.spark.shards.merge_tree import Tree
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.loop import Commit
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.schedule import Round
from sparktrain.training.state import State
from sparktrain.training.tables import CommittedState, Tables
from sparktrain.training.worker import Job, Replica, train_round

R = TypeVar("R")
_IDS_IN_A_ROW = 2  # A guess for each table, which only decides how the driver fetches results.


class TreeExchange:
    name, is_stopped = "tree", False

    def __init__(self, shards: Shards, job: Job, algorithm: Averaging, shipment: Shipment, depth: int) -> None:
        self._cluster, self._shards, self._algorithm, self._depth = shards.cluster, shards, algorithm, depth
        with job.model.without_trained_values():
            data = shipment.dumps(job)
        self._job: Shared[Any] = shards.cluster.share(Pickled(data))
        self._run_id = job.run_id

    @property
    def state(self) -> State:
        return self._committed.snapshot()

    def start(self, state: State) -> None:
        self._committed, self._tree = CommittedState(state), self._tree_for(state)

    def _tree_for(self, state: State) -> Tree:
        """Shape the tree of merges by the size of a worker's result, which is counted in float32s."""
        workers, (limit, _), transfer = len(self._shards.workers), self._cluster.driver_limits, self._algorithm.transfer
        of_model = math.ceil(len(state.parameters) * transfer.codecs.change.size / 4)
        of_model += len(state.buffers) + 2 * len(state.counters)
        of_optimizer = math.ceil(len(state.parameters) * sum(codec.size for codec in transfer.slots) / 4)
        tree = Tree.within_limit(
            limit, self._depth, workers, of_model, of_optimizer, merges_in_float64=transfer.is_exact
        )
        schedule = self._algorithm.schedule
        touched = _IDS_IN_A_ROW * schedule.batch_size * min(schedule.steps_per_round, schedule.steps_per_epoch)
        leaf, root = (
            sum(min(len(table.keys), rows) * (table.values.shape[1] + 3) for table in state.tables)
            for rows in (touched, touched * workers)
        )
        return replace(tree, leaf_bytes=tree.leaf_bytes + 4 * leaf, root_bytes=tree.root_bytes + 8 * root)

    def advance(self, rounds: Sequence[Round]) -> list[Commit]:
        round, stats = rounds[0], SparkTrainingStats()
        start, result = self._algorithm.attempt(self._committed.dense, round, partial(self._run, round, stats))
        with stats.timed("process_params", round.number):
            self._committed.commit(self._algorithm.commit(start, result, round), result.row_changes)
        result.set_stats(stats.merge(result.training_stats or SparkTrainingStats()))
        return [Commit(round, result)]

    def _run(self, round: Round, stats: SparkTrainingStats, state: State) -> Result:
        self._shards.spread(stats, round.number)
        transfer, began = self._algorithm.transfer, time.time()
        with ExitStack() as shared:
            task = partial(_train, self._job, transfer, self._share(transfer.pack_state(state), shared), round)
            merge = partial(transfer.merge, self._tree.groups(self._shards.workers), state.updater_steps)
            sent = time.time()
            packed = self._aggregate(task, PackedResult(), merge, self._tree, shared)
            result = transfer.unpack_result(packed.result, state, packed.changes)
        # Spark is lazy, so one job holds both the training and the aggregation. The workers' timings part them.
        job_seconds, workers = time.time() - sent, result.training_stats or SparkTrainingStats()
        busy = min(workers.busy_seconds(), job_seconds)
        stats.add("broadcast", began, sent - began, round.number)
        stats.add("map_partitions", sent, busy, round.number, rows=result.rows)
        stats.add("aggregate", sent + busy, job_seconds - busy, round.number)
        self._shards.note_times(workers, stats, round.number)
        return result

    def validate(self) -> Evaluation:
        with ExitStack() as shared:
            task = partial(_validate, self._job, self._share(self._committed.dense.for_scoring(), shared))
            return self._aggregate(task, Evaluation(), Evaluation.merge, Tree(self._depth), shared)

    def close(self) -> None:
        self._job.destroy()

    def _aggregate(
        self, task: Callable[..., R], empty: R, merge: Callable[[R, R], R], tree: Tree, shared: ExitStack
    ) -> R:
        """Run a task for each worker, with the rows of the tables that its executor lacks, and merge the values.

        Whole tables go out only before the first round, and to an executor that has missed a round.
        """
        tables = self._committed.tables

        def with_tables(is_whole: bool) -> Callable[..., R]:
            if not tables.arrays:
                return partial(task, None)
            rows = self._share(tables.snapshot() if is_whole else tables.latest, shared)
            run_id, cipher = self._run_id, self._shards.cipher
            update = TableUpdate(run_id=run_id, version=tables.version, rows=rows, is_whole=is_whole, cipher=cipher)
            return partial(task, update)

        merge = partial(_merge_beside, self._job, merge)
        return self._shards.aggregate(with_tables(not tables.version), empty, merge, tree, partial(with_tables, True))

    def _share(self, value: R, until: ExitStack) -> Shared[R]:
        shared = self._cluster.share(value)
        until.callback(shared.destroy)
        return shared


def _merge_beside(job: Shared[Job], merge: Callable[[R, R], R], one: R, other: R) -> R:
    """Merge two values. A Python worker forgets each broadcast that a task does not name, so this names the job."""
    return merge(one, other)


def _train(
    job: Shared[Job],
    transfer: Transfer,
    shared: Shared[PackedState],
    round: Round,
    update: TableUpdate | None,
    worker: int,
    shards: Mapping[str, Shard],
) -> PackedResult:
    stats = SparkTrainingStats()
    with stats.timed("total", round.number, worker):
        with stats.timed("broadcast_get", round.number, worker):
            model, start = job.value.model, transfer.unpack_state(*shared.value)
            tables = update.open() if update else None
        job.value.keep_only(tasks.task_gpu())
        with tasks.task_threads(model):
            result = train_round(job.value, start, round, worker, shards, tasks.task_gpu(), tables)
    return transfer.pack_result(result.merge(Result(training_stats=stats)), start, worker)


def _validate(
    job: Shared[Job], shared: Shared[State], update: TableUpdate | None, worker: int, shards: Mapping[str, Shard]
) -> Evaluation:
    with tasks.task_threads(job.value.model), job.value.network(tasks.task_gpu()) as network:
        replica = Replica(job.value, worker, tasks.task_gpu(), network)
        replica.follow(update.open() if update else Tables({}))
        return replica.validate(shared.value, shards)
