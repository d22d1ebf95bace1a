"""A session that has a ``SparkContext``."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from pyspark import RDD
from pyspark.sql import DataFrame

from sparktrain.spark import frames, jvm
from sparktrain.spark.session import broadcasts, interrupts
from sparktrain.spark.session.cluster import Cluster, Shared
from sparktrain.spark.shards.classic import RddShards
from sparktrain.spark.shards.ingest import Ingested, Pack, Report, Step, stepped

R = TypeVar("R")


class _Shuffled(Ingested):
    """One shuffle carries the rows and the summaries. Shuffles' files are all that is kept."""

    _shuffles: tuple[RDD[bytes], ...] = ()
    _shuffled: RDD[bytes]

    def _as_frame(self, frame: DataFrame, names: list[str], pack: Pack) -> DataFrame:
        return frames.map_to_bytes(frame, names, pack)

    def _deal(self, merge: Callable[[Report, Report], Report]) -> Report:
        records = jvm.binary_rdd(self._packed("train"))
        self.shards = self._chunker.workers or max(records.getNumPartitions(), 1)
        if (validation := self._packed("validation")) is not None:
            records = records.union(jvm.binary_rdd(validation))
        self._shuffled = self._shuffle(records, self._first_shard + self.shards)
        return jvm.only(self._shuffled, range(self._first_shard)).map(pickle.loads).fold(Report(), merge)

    def _shuffle(self, records: RDD[bytes], partitions: int) -> RDD[bytes]:
        self._shuffles += (jvm.shuffle(records, partitions),)
        return self._shuffles[-1]

    def _sent(self, records: RDD[bytes], step: Step, partitions: int) -> RDD[bytes]:
        return self._shuffle(jvm.map_to_bytes(records, partial(_stepped, step)), partitions)

    def _add_picks(self, tally: Step, ranges: int, pick: Step) -> None:
        tallies = self._sent(self.chunks(self.shards), tally, ranges)
        self._shuffled = jvm.side_by_side(self._shuffled, self._sent(tallies, pick, self._first_shard + self.shards))

    def _report(self, step: Step, merge: Callable[[Report, Report], Report]) -> Report:
        return self._sent(self.chunks(self.shards), step, self._first_shard).map(pickle.loads).fold(Report(), merge)

    def chunks(self, workers: int) -> RDD[bytes]:
        shards = range(self._first_shard, self._first_shard + self.shards)
        if workers == self.shards:
            return jvm.only(self._shuffled, shards)
        groups = [jvm.only(self._shuffled, shards[worker::workers]).coalesce(1) for worker in range(workers)]
        return self._shuffled.context.union(groups)

    def close(self) -> None:
        """Delete the shuffles' files now, and not when the driver next collects garbage."""
        for each in self._shuffles:
            jvm.delete_shuffle(each)


def _stepped(step: Step, partition: int, records: Iterable[bytes]) -> Iterator[bytes]:
    return chain.from_iterable(stepped(step, records))


class ClassicCluster(Cluster):
    ingested, shards = _Shuffled, RddShards
    how_to_ship = "ship its .py or .zip file with spark.sparkContext.addPyFile(path) or spark-submit --py-files."

    def __init__(self, session: Any) -> None:
        super().__init__(session)
        self._context = session.sparkContext

    @property
    def slots(self) -> int:
        return self._context.defaultParallelism

    @property
    def driver_limits(self) -> tuple[float, float]:
        return jvm.result_limit(self._context), jvm.driver_heap(self._context)

    def add_package(self, name: str, archive: bytes) -> None:
        context = self._context
        if str(context.master).startswith("local") and "PYSPARK_PYTHON" not in os.environ:
            context.pythonExec = sys.executable  # Spark would start the first python3 on the PATH, whatever it holds.
        if name not in (context._python_includes or []):
            Path(context._temp_dir, name).write_bytes(archive)
            context.addPyFile(str(Path(context._temp_dir, name)))

    def share(self, value: R) -> Shared[R]:
        return broadcasts.share(self._context, value)

    def run_tasks(self, function: Callable[[], R], tasks: int) -> list[R]:
        return self._context.parallelize([], tasks).mapPartitions(lambda nothing: [*nothing, function()]).collect()

    def fold(self, records: DataFrame, merge: Callable[[R, R], R], empty: R) -> R:
        return jvm.binary_rdd(records).map(pickle.loads).treeAggregate(empty, merge, merge)

    def own_jobs(self, run_id: str) -> AbstractContextManager[None]:
        return interrupts.own_jobs(self._context, run_id)
