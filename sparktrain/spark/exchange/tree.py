"""The tree exchange: each round is one Spark job of broadcast, ``mapPartitions`` and a tree of merges."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from sparktrain.algorithms.averaging.algorithm import Averaging
from sparktrain.data.shards.shard import Shard
from sparktrain.spark import tasks
from sparktrain.spark.session import connect_heap
from sparktrain.spark.session.broadcasts import Pickled
from sparktrain.spark.session.cluster import Shared, is_connect
from sparktrain.spark.session.shipping import Shipment
from sparktrain.spark.shards.base import Shards
from sparktrain.spark.shards.merge_tree import Tree
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.loop import Commit
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.schedule import Round
from sparktrain.training.state import State
from sparktrain.training.worker import Job, Replica, train_round


class TreeExchange:
    is_stopped = False

    def __init__(self, shards: Shards, job: Job, algorithm: Averaging, shipment: Shipment, depth: int) -> None:
        self._cluster, self._shards, self._algorithm, self._depth = shards.cluster, shards, algorithm, depth
        data = shipment.dumps(job)
        self._job: Shared[Any] = shards.cluster.share(Pickled(data))
        self._job_bytes, self._slots = len(data), job.averaged_slots

    def start(self, state: State) -> None:
        of_model = len(state.parameters) + len(state.buffers) + 2 * len(state.counters)  # In float32s.
        of_optimizer = len(state.parameters) * self._slots
        workers, (limit, _) = len(self._shards.workers), self._cluster.driver_limits
        if is_connect(self._cluster.session):
            connect_heap.require_heap(self._cluster, self._job_bytes + 4 * (of_model + of_optimizer), workers)
        self._tree = Tree.within_limit(limit, self._depth, workers, of_model, of_optimizer)
        self.state = state

    def advance(self, rounds: Sequence[Round]) -> list[Commit]:
        round, stats = rounds[0], SparkTrainingStats()
        start, result = self._algorithm.attempt(self.state, round, partial(self._run, round, stats))
        with stats.timed("process_params", round.number):
            self.state = self._algorithm.commit(start, result, round)
        result.set_stats(stats.merge(result.training_stats or SparkTrainingStats()))
        return [Commit(round, result)]

    def _run(self, round: Round, stats: SparkTrainingStats, state: State) -> Result:
        self._shards.spread(stats, round.number)
        began = time.time()
        with self._broadcast(state.for_workers()) as shared:
            sent = time.time()
            result = self._shards.aggregate(
                partial(_train, self._job, shared, round), Result(), Result.merge, self._tree
            )
        # Spark is lazy, so one job holds both the training and the aggregation. The workers' timings part them.
        job_seconds, workers = time.time() - sent, result.training_stats or SparkTrainingStats()
        busy = min(workers.busy_seconds(), job_seconds)
        stats.add("broadcast", began, sent - began, round.number)
        stats.add("map_partitions", sent, busy, round.number, rows=result.rows)
        stats.add("aggregate", sent + busy, job_seconds - busy, round.number)
        return result

    def validate(self) -> Evaluation:
        with self._broadcast(self.state.for_scoring()) as shared:
            task = partial(_validate, self._job, shared)
            return self._shards.aggregate(task, Evaluation(), Evaluation.merge, Tree(self._depth))

    def close(self) -> None:
        self._job.destroy()

    @contextmanager
    def _broadcast(self, state: State) -> Iterator[Shared[State]]:
        shared = self._cluster.share(state)
        try:
            yield shared
        finally:
            shared.destroy()


def _train(job: Shared[Job], shared: Shared[State], round: Round, worker: int, shards: Mapping[str, Shard]) -> Result:
    stats = SparkTrainingStats()
    with stats.timed("total", round.number, worker):
        with stats.timed("broadcast_get", round.number, worker):
            model, state = job.value.model, shared.value
        with tasks.task_threads(model):
            result = train_round(job.value, state, round, worker, shards, tasks.task_gpu())
    return result.merge(Result(training_stats=stats))


def _validate(job: Shared[Job], shared: Shared[State], worker: int, shards: Mapping[str, Shard]) -> Evaluation:
    with tasks.task_threads(job.value.model):
        return Replica(job.value, worker, tasks.task_gpu()).validate(shared.value, shards)
