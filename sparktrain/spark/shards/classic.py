"""Shards in a classic session, where tasks can be placed, and held in a barrier stage."""

from __future__ import annotations

import logging
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any, TypeVar

from pyspark import RDD, SparkContext, StorageLevel
from pyspark.sql import DataFrame

from sparktrain.data.shards.chunks import Chunker
from sparktrain.data.shards.scratch import Cipher
from sparktrain.data.shards.shard import Shard
from sparktrain.kernels import library
from sparktrain.spark import arrow_rdd, frames, jvm, tasks
from sparktrain.spark.session.cluster import Cluster
from sparktrain.spark.shards import placement, rdd_merges
from sparktrain.spark.shards.base import UNKNOWN_EXECUTOR, Shards
from sparktrain.spark.shards.executor_files import (
    Handle,
    ShardFiles,
    ShardTask,
    TaskOutcome,
    drain,
)
from sparktrain.spark.shards.ingest import Ingested, IngestReport, Merge, Pack
from sparktrain.spark.shards.merge_tree import Tree
from sparktrain.training.observers.stats import Event, SparkTrainingStats

logger = logging.getLogger("sparktrain")
R = TypeVar("R")
_TRIES = 3  # A task waits only so long for the executor that it prefers.
_HEAP_FOR_RESULTS = 1 / 32  # Executor and driver each make three copies of a result, and Spark's cache takes half.


class ShuffledRows(Ingested[RDD[bytes]]):
    """A fit's rows in the files of one shuffle, which carries the summaries too."""

    _queries: tuple[arrow_rdd.ArrowQuery, ...] = ()
    _shuffled: RDD[bytes]

    def _packed(self, frame: DataFrame, chunker: Chunker, pack: Pack) -> RDD[bytes]:
        self._queries += (arrow_rdd.ArrowQuery(frame, chunker.columns, chunker.encoder.rows_in_a_batch),)
        return self._queries[-1].map(pack)

    def _run_query(self, merge: Merge) -> IngestReport:
        records = self._records(self._frame, self._chunker)
        self.shards = self._chunker.workers or max(records.getNumPartitions(), 1)
        if (validation := self._validation_records()) is not None:
            records = records.union(validation)
        self._shuffled = jvm.shuffle(records, self._first_shard + self.shards)
        report = self._merged(jvm.only(self._shuffled, range(self._first_shard)), merge)
        for query in () if report.error else self._queries:
            query.publish_metrics()
        return report

    def _report(self, report_of: Callable[[Iterable[bytes]], IngestReport], merge: Merge) -> IngestReport:
        reports = jvm.map_to_bytes(self.chunks(self.shards), partial(_pickled, report_of))
        try:  # Large reports are read twice.
            return self._merged(reports.persist(StorageLevel.DISK_ONLY), merge)
        finally:
            reports.unpersist()

    def _merged(self, reports: RDD[bytes], merge: Merge) -> IngestReport:
        """Merge the reports. Those that count millions of ids are too large for one job, and are fetched in parts."""
        limit = _result_limit(self.cluster, reports.context)
        found = reports.mapPartitions(partial(_folded_or_size, merge, limit / reports.getNumPartitions())).collect()
        if not (sizes := [value for value in found if isinstance(value, int)]):
            return reduce(merge, found, IngestReport())
        tree = Tree(depth=2, most_leaves=1, most_roots=1, leaf_bytes=max(sizes), root_bytes=sum(sizes))
        return rdd_merges.aggregate(tree, reports, partial(_folded, merge), merge, limit)

    def chunks(self, workers: int) -> RDD[bytes]:
        shards = range(self._first_shard, self._first_shard + self.shards)
        if workers == self.shards:
            return jvm.only(self._shuffled, shards)
        groups = [jvm.only(self._shuffled, shards[worker::workers]).coalesce(1) for worker in range(workers)]
        return self._shuffled.context.union(groups)

    def close(self) -> None:
        """Delete the shuffle's files now, and not when the driver next collects garbage."""
        if hasattr(self, "_shuffled"):
            jvm.delete_shuffle(self._shuffled)


def _folded(merge: Merge, partition: int, records: Iterable[bytes]) -> IngestReport:
    return reduce(merge, map(pickle.loads, records), IngestReport())


def _folded_or_size(merge: Merge, limit: float, records: Iterable[bytes]) -> list[Any]:
    kept, size = [], 0
    for record in records:
        size += len(record)
        kept += [record] if size <= limit else []
    return [_folded(merge, 0, kept) if size <= limit else size]


def _result_limit(cluster: Cluster, context: SparkContext) -> float:
    """The bytes that one job may return."""
    limit, heap = cluster.driver_limits
    return min(limit, min(heap, jvm.executor_heap(context)) * _HEAP_FOR_RESULTS)


def _pickled(
    function: Callable[[Iterable[bytes]], object], partition: int, records: Iterable[bytes]
) -> Iterator[bytes]:
    yield pickle.dumps(function(records), pickle.HIGHEST_PROTOCOL)


class RddShards(Shards):
    _spread_over, _tries = "", 0
    _copy: RDD[bytes] | None = None

    @cached_property
    def _stragglers(self) -> placement.StragglerDetector:
        return placement.StragglerDetector()

    def note_times(self, of_workers: SparkTrainingStats, stats: SparkTrainingStats, round: int) -> None:
        if " " not in self._spread_over:  # There is just one executor.
            return

        def places() -> tuple[list[str | None], dict[str, int]]:
            return jvm.cached_on(self._handles), jvm.executor_slots(self.context)

        before = set(self._stragglers.slow)
        self._stragglers.note(of_workers, self._displaced, round, places)
        for location in self._stragglers.slow.keys() - before:
            host = location.removeprefix("executor_").rpartition("_")[0]
            logger.warning(
                "Executor %s on %s is much slower than the others, who take over its shards.",
                location.rpartition("_")[2],
                host,
            )
            stats.extend([Event("slow_executor", round, None, time.time(), 0.0, 0, host, 0, 0)])
        if self._stragglers.slow.keys() != before:
            self._tries = _TRIES

    @property
    def context(self) -> SparkContext:
        return self._chunks.context

    def _handles_of(self, chunks: RDD[bytes]) -> RDD[Handle]:
        return chunks.mapPartitionsWithIndex(self._files.fill).persist(StorageLevel.MEMORY_AND_DISK)

    def _read_handles(self) -> list[Handle]:
        return self._handles.collect()

    def _run(
        self, task: ShardTask[R], workers: list[int], merge: Callable[..., TaskOutcome[R]], tree: Tree
    ) -> TaskOutcome[R]:
        source = self._chunks if task.has_chunks else self._handles
        chosen = source if len(workers) == len(self._contents) else jvm.only(source, workers)
        limit, folder = self._result_limit, self.cluster.common_folder()
        return rdd_merges.aggregate(tree, chosen, lambda i, rows: task(workers[i], rows), merge, limit, folder)

    @cached_property
    def _result_limit(self) -> float:
        return _result_limit(self.cluster, self.context)

    def spread(self, stats: SparkTrainingStats, round: int, *, is_needed: bool = False) -> None:
        context = self.context
        if (present := jvm.executor_ids(context)) != self._spread_over or is_needed:
            self._spread_over, self._tries = present, _TRIES
        slots = jvm.executor_slots(context) if self._tries and present else {}
        if len(slots) != len(present.split()) or not slots:  # Spark has not yet noted the newest executor.
            return
        homes, usable = (
            jvm.cached_on(self._handles),
            {key: slots[key] for key in slots if key not in self._stragglers.slow},
        )
        wanted = placement.spread([homes[worker] for worker in self.workers], usable or slots)
        moved = {worker: home for worker, home in zip(self.workers, wanted, strict=True) if home != homes[worker]}
        self._tries = self._tries - 1 if moved else 0
        if moved:
            logger.info("Moving the shards of workers %s to other executors", list(moved))
            earlier = self._handles
            with stats.timed("spread_shards", round):
                placed = jvm.preferring(self._chunks, [moved.get(worker, home) for worker, home in enumerate(homes)])
                self._handles = self._handles_of(placed)
                earlier.unpersist()
                self._collect()

    def barrier(self, task: Callable[[int, int, Mapping[str, Shard] | None], R], *, brings_rows: bool) -> RDD[R]:
        """Return a stage that runs ``task`` for all workers at once, with the rank, the worker and any shards.

        Spark refuses a barrier over pruned or joined partitions, so rows that are brought go through another shuffle.
        """
        homes = jvm.cached_on(self._handles)
        source = jvm.located(self.context, [homes[worker] for worker in self.workers])
        if brings_rows:
            if self._copy is None:
                addressed = jvm.map_to_bytes(
                    jvm.only(self._chunks, self.workers), partial(_to_own_partition, self.cipher)
                )
                self._copy = jvm.shuffle(addressed, len(self.workers))
            source, self._executors = self._copy, self._executors | {UNKNOWN_EXECUTOR}
        return source.barrier().mapPartitionsWithIndex(
            partial(_in_barrier, self._files, task, self.workers, brings_rows)
        )

    def close(self) -> None:
        if self._copy is not None:
            jvm.delete_shuffle(self._copy)
        super().close()


def _in_barrier(
    files: ShardFiles,
    task: Callable[..., R],
    workers: Sequence[int],
    has_chunks: bool,
    rank: int,
    records: Iterable[bytes],
) -> list[R]:
    shards = files.open(workers[rank], records if has_chunks else None)
    with library.using(files.is_compiled):
        value = task(rank, workers[rank], shards)
    drain(records)
    return [value]


def _to_own_partition(cipher: Cipher, partition: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in tasks.spooled(chunks, cipher):
        yield frames.address(partition)
        yield chunk
