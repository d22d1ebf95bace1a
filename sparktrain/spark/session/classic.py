"""A session that has a ``SparkContext``."""

from __future__ import annotations

import math
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pyspark.sql import DataFrame, SparkSession

from sparktrain.spark import arrow_rdd, jvm, shortages
from sparktrain.spark.session import broadcasts, interrupts
from sparktrain.spark.session.cluster import IO_ENCRYPTION, Cluster, OfBatches, Refuse, Shared
from sparktrain.spark.session.hadoop_folder import HadoopFolder
from sparktrain.spark.shards import rdd_merges
from sparktrain.spark.shards.merge_tree import Tree

R = TypeVar("R")
_ROWS_IN_A_BATCH = 10_000  # As in a UDF.


class ClassicCluster(Cluster):
    can_preload = True
    how_to_ship = "ship its .py or .zip file with spark.sparkContext.addPyFile(path) or spark-submit --py-files."
    where_paths_are = ""

    def __init__(self, session: SparkSession) -> None:
        super().__init__(session)
        self._context = session.sparkContext

    @property
    def slots(self) -> int:
        return max(jvm.task_slots(self._context), 1)

    @property
    def slots_of_a_live_executor(self) -> int | None:
        return None if jvm.is_local(self._context) else max(jvm.executor_slots(self._context).values(), default=None)

    @property
    def encrypts(self) -> bool:
        return jvm.is_set(self._context, IO_ENCRYPTION)  # A later builder can change what the session says of it.

    def common_folder(self) -> Path | None:
        is_possible = jvm.is_local(self._context) and not self.encrypts
        return Path(self._context._temp_dir, f"tmp{uuid.uuid4().hex}") if is_possible else None

    @property
    def driver_limits(self) -> tuple[float, float]:
        return jvm.result_limit(self._context), jvm.driver_heap(self._context)

    def folder(self, path: str) -> HadoopFolder:
        return HadoopFolder(self.session, path)

    def query_plans(self, frame: Any) -> tuple[str, str]:
        execution = frame._jdf.queryExecution()
        return execution.analyzed().toString(), execution.executedPlan().toString()

    def streaming_query_id(self) -> str | None:
        return self._context.getLocalProperty("sql.streaming.queryId")

    def add_package(self, name: str, archive: bytes) -> None:
        context = self._context
        if str(context.master).startswith("local") and "PYSPARK_PYTHON" not in os.environ:
            context.pythonExec = sys.executable  # Spark would start the first python3 on the PATH, whatever it holds.
        if name not in (context._python_includes or []):
            with shortages.writing_to(context._temp_dir):
                (path := Path(context._temp_dir, name)).touch(0o600)
                path.write_bytes(archive)
            context.addPyFile(str(path))

    def share(self, value: R) -> Shared[R]:
        return broadcasts.share(self._context, value, self.common_folder())

    def run_tasks(self, function: Callable[[], R], tasks: int) -> list[R]:
        return self._context.parallelize([], tasks).mapPartitions(lambda nothing: [function(), *nothing]).collect()

    def fold(
        self, frame: DataFrame, names: Sequence[str], function: OfBatches[R], merge: Callable[[R, R], R]
    ) -> R | None:
        with arrow_rdd.as_an_action(self.session):
            query = arrow_rdd.ArrowQuery(frame, names, _ROWS_IN_A_BATCH)
            values = query.map(lambda batches: [pickle.dumps(function(batches))])
            if not values.getNumPartitions():
                whole = None
            else:
                whole = rdd_merges.aggregate(Tree(depth=2), values, _only_value, merge, math.inf)
            query.publish_metrics()
        return whole

    def failing_fast(self) -> AbstractContextManager[Refuse]:
        return interrupts.on_refusal(self._context)

    @contextmanager
    def own_jobs(self, run_id: str) -> Iterator[None]:
        # Any job of a fit may run the query again, for the partitions that were lost with an executor.
        with interrupts.own_jobs(self._context, run_id), arrow_rdd.as_an_action(self.session):
            yield


def _only_value(partition: int, records: Iterable[bytes]) -> Any:
    (record,) = records
    return pickle.loads(record)
