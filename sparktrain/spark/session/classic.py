"""A session that has a ``SparkContext``."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from pyspark.sql import DataFrame, SparkSession

from sparktrain.spark import jvm
from sparktrain.spark.session import broadcasts, capacity, interrupts
from sparktrain.spark.session.cluster import Cluster, Shared

R = TypeVar("R")


class ClassicCluster(Cluster):
    how_to_ship = "ship its .py or .zip file with spark.sparkContext.addPyFile(path) or spark-submit --py-files."

    def __init__(self, session: SparkSession) -> None:
        super().__init__(session)
        self._context = session.sparkContext

    @property
    def slots(self) -> int:
        return self._context.defaultParallelism

    @property
    def task_slots(self) -> int:
        return max(jvm.task_slots(self._context), 1) if capacity.asks_for_more_than_a_core(self) else self.slots

    @property
    def slots_of_a_live_executor(self) -> int | None:
        return None if jvm.is_local(self._context) else max(jvm.executor_slots(self._context).values(), default=None)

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
        return self._context.parallelize([], tasks).mapPartitions(lambda nothing: [function(), *nothing]).collect()

    def fold(self, records: DataFrame, merge: Callable[[R, R], R], empty: R) -> R:
        return jvm.binary_rdd(records).map(pickle.loads).treeAggregate(empty, merge, merge)

    def own_jobs(self, run_id: str) -> AbstractContextManager[None]:
        return interrupts.own_jobs(self._context, run_id)
