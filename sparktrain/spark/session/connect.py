"""A Spark Connect session, which has no RDDs and no broadcasts."""

from __future__ import annotations

import base64
import hashlib
import logging
import math
import os
import pickle
import re
import socket
import tempfile
import types
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain.errors import DataError, TrainingError
from sparktrain.spark import frames, tasks
from sparktrain.spark.session import capacity, connect_heap, value_rows
from sparktrain.spark.session.cluster import Cluster, OfBatches, Refuse, Shared
from sparktrain.spark.session.table_folder import TableFolder

R = TypeVar("R")
Batches = Iterable[pa.RecordBatch]
logger = logging.getLogger("sparktrain")
_MIB = 2**20
_LARGEST_REQUEST = 120 * _MIB  # Of the 128 that a server takes.
_FIXED_PARALLELISM = ("spark.default.parallelism", "spark.sql.leafNodeDefaultParallelism")
_artifacts: set[tuple[str, str]] = set()  # By session.


class ConnectCluster(Cluster):
    can_preload = False
    how_to_ship = "ship its .py or .zip file with spark.addArtifacts(path, pyfile=True)."
    where_paths_are = " on the Connect server"

    @cached_property
    def slots(self) -> int:
        return self.count_slots()

    def count_slots(self) -> int:
        """Count the task slots with a small job.

        A range has a partition for each of the executors' cores, unless a setting fixes their number.
        """
        if any(map(self.setting, _FIXED_PARALLELISM)):
            cores = self._cores_of_executors
        else:
            last = self.session.range(2**16).where(F.col("id") == 2**16 - 1)
            cores = last.select(F.spark_partition_id()).collect()[0][0] + 1
        own, per_executor = self.setting("spark.executor.cores"), capacity.tasks_of_an_executor(self)
        cpus = float(self.setting("spark.task.cpus") or 1)
        return max(cores * per_executor // int(own) if own and per_executor else int(cores / cpus), 1)

    @cached_property
    def _cores_of_executors(self) -> int:
        """The cores of all executors, found by running tasks on them.

        Spark gives a job's tasks to the executors in turn. So once one answers twice, all have answered.
        """
        master = self.setting("spark.master") or ""
        if local := re.fullmatch(r"local(?:\[(\d+)[^]]*\])?", master):
            return int(local[1] or 1)

        def machine() -> tuple[tuple[str, str], int]:  # Nested, so that it travels by value.
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            return (socket.gethostname(), os.environ.get("SPARK_LOCAL_DIRS", "")), cores

        asked = 4
        while len(found := dict(self.run_tasks(machine, asked))) == asked:
            asked *= 4
        # Without that setting, a standalone worker's executor takes the whole machine, and any other one core.
        own = int(self.setting("spark.executor.cores") or (0 if master.startswith(("spark:", "local[")) else 1))
        cores = sum(own or of_machine for of_machine in found.values())
        return min(cores, int(self.setting("spark.cores.max") or cores))

    @property
    def driver_limits(self) -> tuple[float, float]:
        setting = self.setting("spark.driver.maxResultSize") or "1g"
        number, unit = re.findall(r"(\d+)\s*([kmgt]?)", setting.lower())[0]
        return int(number) * 1024 ** ("kmgt".index(unit) + 1 if unit else 0) or math.inf, math.inf

    def folder(self, path: str) -> TableFolder:
        return TableFolder(self.session, path)

    def query_plans(self, frame: Any) -> tuple[str, str]:
        analyzed, _, rest = frame._explain_string(extended=True).partition("== Optimized Logical Plan ==")
        return analyzed.partition("== Analyzed Logical Plan ==")[2], rest.partition("== Physical Plan ==")[2]

    def add_package(self, name: str, archive: bytes) -> None:
        """Add the zip file to the session's artifacts.

        Where that is refused, the executors must have the package installed, and the fit's first job checks that.
        """
        if refusal := self._add(name, archive, pyfile=True):
            logger.info("The server does not take %s: %s", name, refusal)

    def _add(self, name: str, data: bytes, **kind: bool) -> str | None:
        """Add an artifact unless the session has it, and return the reason if the server refuses it."""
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
        """Send a small value inside the tasks' functions, and a large one as a file of the session."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        inside = types.SimpleNamespace(value=value, destroy=tuple)  # Of no class that needs sparktrain.
        if len(data) <= _MIB or len(data) <= connect_heap.largest_function(self):
            return inside
        cipher = self.new_cipher()  # The server keeps a session's files as they come.
        data, decrypt = cipher.encrypt(data), cipher.decrypt if cipher.key else bytes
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

            return types.SimpleNamespace(value=pickle.loads(decrypt(Path(SparkFiles.get(name)).read_bytes())))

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

    def fold(
        self, frame: DataFrame, names: Sequence[str], function: OfBatches[R], merge: Callable[[R, R], R]
    ) -> R | None:
        values = frames.map_batches(frame, names, partial(_as_pieces, function), value_rows.SCHEMA)
        found = value_rows.merged(values, merge, [] if self.slots <= 16 else [math.isqrt(self.slots)])
        return reduce(merge, found) if found else None

    @contextmanager
    def failing_fast(self) -> Iterator[Refuse]:
        """Yield a function that fails its task, and raise that task's error here.

        Only a task that fails can end a query. Its error comes back as text, so that holds the error's pickle.
        """
        mark = uuid.uuid4().hex  # No value that another error quotes from the data can pass for it.
        try:
            yield partial(_refuse, mark)
        except Exception as error:
            if found := re.search(f"{mark}<(.*?)>", str(error)):
                raise pickle.loads(base64.b64decode(found[1])) from None
            raise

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


def _as_pieces(function: OfBatches[object], batches: frames.Batches) -> Iterator[pa.RecordBatch]:
    return value_rows.of_value(tasks.task_context().partitionId(), function(batches))


def _refuse(mark: str, error: DataError) -> None:
    raise DataError(f"{error}\n{mark}<{base64.b64encode(pickle.dumps(error)).decode()}>") from None
