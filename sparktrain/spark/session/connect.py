"""A Spark Connect session, which has no RDDs and no broadcasts."""

from __future__ import annotations

import hashlib
import logging
import math
import pickle
import re
import tempfile
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain.errors import TrainingError
from sparktrain.spark import tasks
from sparktrain.spark.session import capacity, connect_heap, value_rows
from sparktrain.spark.session.cluster import Cluster, Shared

R = TypeVar("R")
Batches = Iterable[pa.RecordBatch]
logger = logging.getLogger("sparktrain")
_MIB = 2**20
_LARGEST_REQUEST = 120 * _MIB  # Of the 128 that a server takes.
_artifacts: set[tuple[str, str]] = set()  # By session.


class ConnectCluster(Cluster):
    how_to_ship = "ship its .py or .zip file with spark.addArtifacts(path, pyfile=True)."

    @cached_property
    def slots(self) -> int:
        return self.count_slots()

    def count_slots(self) -> int:
        last = self.session.range(2**16).where(F.col("id") == 2**16 - 1)
        return last.select(F.spark_partition_id()).collect()[0][0] + 1

    @property
    def task_slots(self) -> int:
        cores, each = self.setting("spark.executor.cores"), capacity.tasks_of_an_executor(self)
        share = each / int(cores) if cores and each else 1 / float(self.setting("spark.task.cpus") or 1)
        return max(int(self.slots * share), 1)

    @property
    def driver_limits(self) -> tuple[float, float]:
        setting = self.setting("spark.driver.maxResultSize") or "1g"
        number, unit = re.findall(r"(\d+)\s*([kmgt]?)", setting.lower())[0]
        return int(number) * 1024 ** ("kmgt".index(unit) + 1 if unit else 0) or math.inf, math.inf

    def add_package(self, name: str, archive: bytes) -> None:
        """Where that is refused, the executors must have the package installed, and the fit's first job checks that."""
        if refusal := self._add(name, archive, pyfile=True):
            logger.info("The server does not take %s: %s", name, refusal)

    def _add(self, name: str, data: bytes, **kind: bool) -> str | None:
        """Gives the reason if the server refuses the file."""
        if (key := (self.session.client._session_id, name)) not in _artifacts:
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, name).write_bytes(data)
                try:
                    self.session.addArtifacts(str(Path(scratch, name)), **kind)
                except Exception as error:
                    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
            _artifacts.add(key)
        return None

    def share(self, value: R) -> Shared[R]:
        """A small value travels inside the tasks' functions, and a large one as a file of the session."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        inside = types.SimpleNamespace(value=value, destroy=tuple)  # Of no class that needs sparktrain.
        if len(data) <= _MIB or len(data) <= connect_heap.largest_function(self):
            return inside
        name = f"sparktrain-{hashlib.sha256(data).hexdigest()[:16]}.pickle"
        if refusal := self._add(name, data, file=True):
            if len(data) <= _LARGEST_REQUEST:
                return inside
            raise TrainingError(
                f"The model takes {len(data) // _MIB:,} MB, and this server refuses it as a file ({refusal}). "
                f"A request holds {_LARGEST_REQUEST // _MIB} MB. "
                'Set transfer_dtype="int8", or use a smaller model or a classic session.'
            )

        def load() -> object:  # Nested, so that it travels by value.
            from pyspark import SparkFiles

            return types.SimpleNamespace(value=pickle.loads(Path(SparkFiles.get(name)).read_bytes()))

        class InFile(types.SimpleNamespace):
            def __reduce__(self) -> tuple[Any, ...]:
                return load, ()

        return InFile(value=value, destroy=tuple)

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
