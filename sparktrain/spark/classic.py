"""A session that has a ``SparkContext``."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from pyspark import RDD
from pyspark.sql import DataFrame

from sparktrain.spark import broadcasts, frames, interrupts, jvm
from sparktrain.spark.cluster import Cluster, Shared
from sparktrain.spark.ingest import Ingested, Pack, Report
from sparktrain.spark.rdd_shards import RddShards

R = TypeVar("R")


class _Shuffled(Ingested):
    """One shuffle carries the rows and the summaries, and its files are all that is kept."""

    _shuffled: RDD[bytes] | None = None

    def _as_frame(self, frame: DataFrame, names: list[str], pack: Pack) -> DataFrame:
        return frames.map_to_bytes(frame, names, pack)

    def _deal(self, merge: Callable[[Report, Report], Report]) -> Report:
        records = jvm.binary_rdd(self._packed("train"))
        self.shards = self._packer.workers or max(records.getNumPartitions(), 1)
        if (validation := self._packed("validation")) is not None:
            records = records.union(jvm.binary_rdd(validation))
        self._shuffled = jvm.shuffle(records, self._first_shard + self.shards)
        return jvm.only(self._shuffled, range(self._first_shard)).map(pickle.loads).fold(Report(), merge)

    def parcels(self, workers: int) -> RDD[bytes]:
        assert self._shuffled is not None
        shards = range(self._first_shard, self._first_shard + self.shards)
        if workers == self.shards:
            return jvm.only(self._shuffled, shards)
        groups = [jvm.only(self._shuffled, shards[worker::workers]).coalesce(1) for worker in range(workers)]
        return self._shuffled.context.union(groups)

    def close(self) -> None:
        """Delete the shuffle's files now, and not when the driver next collects garbage."""
        if self._shuffled is not None:
            jvm.delete_shuffle(self._shuffled)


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
