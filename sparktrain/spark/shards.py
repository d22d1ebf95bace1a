"""The workers' shards as files on the executors, and jobs that run where the files are.

A cached RDD with one small handle for each worker draws that worker's tasks to the executor that has its files. The
files are only a cache: Spark refills them when it rebuilds a lost handle, and a task that Spark places on an executor
without them is run again on the parcels, and fills them there.
"""

from __future__ import annotations

import logging
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from pyspark import RDD, Broadcast, StorageLevel

from sparktrain.data.checksums import Checksums
from sparktrain.data.encoder import Encoder
from sparktrain.data.parcels import Contents, open_shards, write_shards
from sparktrain.data.shard import Shard
from sparktrain.errors import DataError, TrainingError
from sparktrain.spark import jvm, placement, tasks
from sparktrain.spark.aggregation import Tree
from sparktrain.spark.ingest import Ingested
from sparktrain.training.stats import SparkTrainingStats

logger = logging.getLogger("sparktrain")
R = TypeVar("R")
Task = Callable[[int, Mapping[str, Shard]], R]
_SWEEPS = 3
_UNKNOWN = ""  # An executor that never answers a sweep, so that all the sweeps run.
_TRIES = 3  # A task waits only so long for the executor that it prefers.


@dataclass(frozen=True, eq=False)
class Handle:
    """What one worker's files hold, and on which executor."""

    executor: str
    contents: Contents | None = None
    error: DataError | None = None


@dataclass(frozen=True)
class _Files:
    """A fit's files, as an executor sees them."""

    run_id: str
    encoder: Broadcast[Encoder]
    expected_rows: Sequence[int]

    def folder(self, worker: int) -> Path:
        return tasks.local_folder(worker) / f"sparktrain-{self.run_id}" / str(worker)

    def fill(self, worker: int, parcels: Iterable[bytes]) -> list[Handle]:
        folder = self.folder(worker)
        if folder.exists():
            _drain(parcels)
            return [Handle(_executor(), pickle.loads((folder / "contents").read_bytes()))]
        folder.parent.mkdir(exist_ok=True)
        # The files appear whole or not at all, also when two attempts run at once.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, tasks.task_threads():
            staged = Path(scratch, "shard")
            try:
                contents = write_shards(staged, self.encoder.value, map(pickle.loads, parcels))
            except DataError as error:
                return [Handle(_executor(), error=error)]
            # When a shuffle's fetch fails, PySpark just ends the input. Such a part must not pass for the whole.
            if (found := sum(int(counts.sum()) for counts in contents.rows.values())) != self.expected_rows[worker]:
                raise DataError(_changed(worker, f"{found:,} where there were {self.expected_rows[worker]:,}"))
            (staged / "contents").write_bytes(pickle.dumps(contents))
            try:
                staged.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
        return [Handle(_executor(), contents)]

    def open(self, worker: int, parcels: Iterable[bytes] | None) -> dict[str, Shard] | None:
        if parcels is not None:
            (handle,) = self.fill(worker, parcels)
            if handle.error is not None:
                raise handle.error
        folder = self.folder(worker)
        return open_shards(folder) if folder.exists() else None


@dataclass(frozen=True)
class _Outcome(Generic[R]):
    value: R
    executors: frozenset[str] = frozenset()
    missed: frozenset[int] = frozenset()
    checksums: Mapping[int, int] = field(default_factory=dict)  # Of the rows that each worker used.


@dataclass(frozen=True)
class _Visit(Generic[R]):
    """Runs a task on each worker's files. Its input is that worker's handle or, after a miss, its parcels."""

    files: _Files
    task: Task[R]
    empty: R
    workers: Sequence[int]  # For each partition of this job.
    has_parcels: bool

    def __call__(self, partition: int, records: Iterable[Any]) -> _Outcome[R]:
        worker = self.workers[partition]
        shards = self.files.open(worker, records if self.has_parcels else None)
        outcome = _Outcome(self.empty, missed=frozenset([worker]))
        if shards is not None:
            checksums = {worker: checksum_of(shards)}
            outcome = _Outcome(self.task(worker, shards), frozenset([_executor()]), checksums=checksums)
        # Unread input would cost the Python worker. Read first, it would cost a wait for TCP's delayed ACK.
        _drain(records)
        return outcome


class Shards:
    """Closing it removes all that it left on the cluster."""

    def __init__(self, ingested: Ingested, workers: int, encoder: Encoder, run_id: str) -> None:
        self._parcels = parcels = ingested.parcels(workers)
        self._files = _Files(run_id, parcels.context.broadcast(encoder), ingested.rows(workers))
        self._handles, self.context = self._handles_of(parcels), parcels.context
        self._copy: RDD[bytes] | None = None
        self._executors: set[str] = set()
        self._spread_over, self._tries = "", 0
        self.workers: list[int] = np.flatnonzero(self._files.expected_rows).tolist()  # Those that have rows.

    def _handles_of(self, parcels: RDD[bytes]) -> RDD[Handle]:
        return parcels.mapPartitionsWithIndex(self._files.fill).persist(StorageLevel.MEMORY_AND_DISK)

    def _collect(self) -> list[Handle]:
        handles = self._handles.collect()
        self._executors.update(handle.executor for handle in handles)
        for handle in handles:
            if handle.error is not None:
                raise handle.error
        return handles

    def fill(self) -> list[Contents]:
        self._contents = [handle.contents for handle in self._collect() if handle.contents]
        return self._contents

    def spread(self, stats: SparkTrainingStats, round: int, *, is_needed: bool = False) -> None:
        """When executors have come or gone, move shards so that all take equal turns."""
        context = self.context
        if (present := jvm.executor_ids(context)) != self._spread_over or is_needed:
            self._spread_over, self._tries = present, _TRIES
        slots = jvm.executor_slots(context) if self._tries and present else {}
        if len(slots) != len(present.split()) or not slots:  # Spark has not yet noted the newest executor.
            return
        homes = jvm.cached_on(self._handles)
        wanted = placement.spread([homes[worker] for worker in self.workers], slots)
        moved = {worker: home for worker, home in zip(self.workers, wanted, strict=True) if home != homes[worker]}
        self._tries = self._tries - 1 if moved else 0
        if moved:
            logger.info("Moving the shards of workers %s to other executors", list(moved))
            earlier = self._handles
            with stats.timed("spread_shards", round):
                placed = jvm.preferring(self._parcels, [moved.get(worker, home) for worker, home in enumerate(homes)])
                self._handles = self._handles_of(placed)
                earlier.unpersist()
                self._collect()

    def aggregate(self, task: Task[R], empty: R, merge: Callable[[R, R], R], tree: Tree) -> R:
        """Run ``task`` for every worker that has rows, in ``mapPartitions``, and merge the values in a tree."""
        combine = partial(_combined, merge)

        def run(source: RDD[Any], workers: list[int]) -> _Outcome[R]:
            visit = _Visit(self._files, task, empty, workers, has_parcels=source is self._parcels)
            chosen = source if len(workers) == len(self._contents) else jvm.only(source, workers)
            return tree.aggregate(chosen, visit, combine)

        outcome = run(self._handles, self.workers)
        if outcome.missed:
            logger.info("Workers %s ran on executors without their shards, and will fill them", sorted(outcome.missed))
            again = run(self._parcels, sorted(outcome.missed))
            if again.missed:
                raise TrainingError("A shard's files vanished as it was filled. Check what cleans spark.local.dir.")
            outcome = combine(outcome, again)
        self._executors |= outcome.executors
        self.require_unchanged(outcome.checksums)
        return outcome.value

    def require_unchanged(self, checksums: Mapping[int, int]) -> None:
        for worker in self.workers:
            if checksums[worker] != _checksum(self._contents[worker].checksums):
                raise DataError(_changed(worker, "other rows, or the same in another order"))

    def barrier(self, task: Callable[[int, int, Mapping[str, Shard] | None], R], *, brings_rows: bool) -> RDD[R]:
        """A stage that runs ``task`` for all workers at once, with the rank, the worker and any shards that it finds.

        Spark refuses a barrier over pruned or joined partitions, so rows that are brought go through another shuffle.
        """
        homes = jvm.cached_on(self._handles)
        source = jvm.located(self.context, [homes[worker] for worker in self.workers])
        if brings_rows:
            if self._copy is None:
                addressed = jvm.map_to_bytes(jvm.only(self._parcels, self.workers), _to_own_partition)
                self._copy = jvm.shuffle(addressed, len(self.workers))
            source, self._executors = self._copy, self._executors | {_UNKNOWN}
        return source.barrier().mapPartitionsWithIndex(partial(_stay, self._files, task, self.workers, brings_rows))

    def close(self) -> None:
        if self._copy is not None:
            jvm.delete_shuffle(self._copy)
        self._handles.unpersist(blocking=True)
        self._files.encoder.destroy()
        # A task cannot be sent to a chosen executor. Spark spreads a job over those with free slots, so repeat it
        # until all have answered. One that never does is gone or busy, and its files go when it ends.
        context, left = self.context, self._executors
        for sweep in range(_SWEEPS):
            slots = max(context.defaultParallelism, len(self._executors))
            delete = partial(_delete_files, self._files.run_id, sweep * 0.2)
            left = left - set(context.parallelize([], slots).mapPartitions(delete).collect())
            if not left:
                break


def _combined(merge: Callable[[R, R], R], one: _Outcome[R], other: _Outcome[R]) -> _Outcome[R]:
    checksums = {**one.checksums, **other.checksums}
    return _Outcome(
        merge(one.value, other.value), one.executors | other.executors, one.missed | other.missed, checksums
    )


def _stay(
    files: _Files, task: Callable[..., R], workers: Sequence[int], has_parcels: bool, rank: int, records: Iterable[Any]
) -> list[R]:
    shards = files.open(workers[rank], records if has_parcels else None)
    value = task(rank, workers[rank], shards)
    _drain(records)
    return [value]


def _to_own_partition(partition: int, parcels: Iterable[bytes]) -> Iterator[bytes]:
    for parcel in tasks.spooled(parcels):
        yield jvm.address(partition)
        yield parcel


def checksum_of(shards: Mapping[str, Shard]) -> int:
    return _checksum({split: shard.checksums for split, shard in shards.items()})


def _checksum(by_split: Mapping[str, Checksums]) -> int:
    return sum(each.get("order", 0) + each.get("rows", 0) for each in by_split.values())


def _changed(worker: int, found: str) -> str:
    return (
        f"Spark rebuilt worker {worker}'s lost rows, and got {found}. The query's source changed, or the query is not "
        "deterministic. Write the frame to a table or checkpoint it, and fit on that."
    )


def _drain(records: Iterable[Any]) -> None:
    for _ in records:
        pass


def _executor() -> str:
    return os.environ["SPARK_LOCAL_DIRS"]


def _delete_files(run_id: str, linger: float, partition: Iterable[Any]) -> list[str]:
    for folder in tasks.local_folders():
        shutil.rmtree(folder / f"sparktrain-{run_id}", ignore_errors=True)
    time.sleep(linger)  # Holding the slot sends the job's other tasks to other executors.
    return [_executor(), *partition]
