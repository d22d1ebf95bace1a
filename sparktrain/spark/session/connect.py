"""A Spark Connect session, which has no RDDs and no broadcasts. Values travel inside the tasks' functions."""

from __future__ import annotations

import math
import pickle
import re
import tempfile
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain.errors import TrainingError
from sparktrain.spark import tasks
from sparktrain.spark.session import value_rows
from sparktrain.spark.session.cluster import Cluster, Shared
from sparktrain.spark.session.connect_heap import LARGEST_SHARED_BYTES

R = TypeVar("R")
Batches = Iterable[pa.RecordBatch]
_packages: set[tuple[str, str]] = set()  # By session.


class ConnectCluster(Cluster):
    how_to_ship = "ship its .py or .zip file with spark.addArtifacts(path, pyfile=True)."

    @cached_property
    def slots(self) -> int:
        last = self.session.range(2**16).where(F.col("id") == 2**16 - 1)
        return last.select(F.spark_partition_id()).collect()[0][0] + 1

    @property
    def driver_limits(self) -> tuple[float, float]:
        setting = "1g"
        with suppress(Exception):  # A managed server may hide it.
            setting = self.session.conf.get("spark.driver.maxResultSize", setting) or setting
        number, unit = re.findall(r"(\d+)\s*([kmgt]?)", setting.lower())[0]
        return int(number) * 1024 ** ("kmgt".index(unit) + 1 if unit else 0) or math.inf, math.inf

    def add_package(self, name: str, archive: bytes) -> None:
        if (key := (self.session.client._session_id, name)) not in _packages:
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, name).write_bytes(archive)
                self.session.addArtifacts(str(Path(scratch, name)), pyfile=True)
            _packages.add(key)

    def share(self, value: R) -> Shared[R]:
        if (size := len(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))) > LARGEST_SHARED_BYTES:
            raise TrainingError(
                f"The model and its optimizer's state take {size / 2**20:,.0f} MB, but Spark Connect sends at most "
                f"{LARGEST_SHARED_BYTES // 2**20} MB to a task. Set average_optimizer_state=False, or use a smaller "
                "model or a classic session."
            )
        return types.SimpleNamespace(value=value, destroy=tuple)  # Of no class that needs sparktrain.

    def run_tasks(self, function: Callable[[], R], tasks: int) -> list[R]:
        def run(batches: Batches) -> Iterator[pa.RecordBatch]:  # Nested, so that it travels by value.
            list(batches)
            yield pa.record_batch({"record": [pickle.dumps(function())]})

        rows = self.session.range(tasks, numPartitions=tasks).mapInArrow(run, "record binary").collect()
        return [pickle.loads(row.record) for row in rows]

    def fold(self, records: DataFrame, merge: Callable[[R, R], R], empty: R) -> R:
        widths = [] if self.slots <= 16 else [math.isqrt(self.slots)]
        values = records.mapInArrow(partial(_as_pieces, merge), value_rows.SCHEMA)
        return reduce(merge, value_rows.merged(values, merge, widths), empty)

    @contextmanager
    def own_jobs(self, run_id: str) -> Iterator[None]:
        self.session.addTag(tag := f"sparktrain-{run_id}")
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            with suppress(Exception):
                self.session.interruptTag(tag)
            raise
        finally:
            self.session.removeTag(tag)


def _as_pieces(merge: Callable[[R, R], R], batches: Batches) -> Iterator[pa.RecordBatch]:
    if found := [pickle.loads(record) for batch in batches for record in batch["record"].to_pylist()]:
        yield from value_rows.of_value(tasks.task_context().partitionId(), reduce(merge, found))
