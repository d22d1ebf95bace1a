"""What sparktrain asks of a Spark session. A classic one answers with RDDs, and a Connect one with DataFrames."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from sparktrain.data.shards.scratch import Cipher
from sparktrain.errors import DataError
from sparktrain.spark.folders import SparkFolder

IO_ENCRYPTION = "spark.io.encryption.enabled"
R = TypeVar("R")
V = TypeVar("V", covariant=True)
OfBatches = Callable[[Iterator[pa.RecordBatch]], R]
Refuse = Callable[[DataError], None]


class Shared(Protocol, Generic[V]):
    """A value that tasks can read."""

    @property
    def value(self) -> V: ...

    def destroy(self) -> None: ...


class Cluster(ABC):
    can_preload: bool  # A task can wait for imports on another thread before it unpickles what is shared.
    how_to_ship: str
    where_paths_are: str  # For errors. It is empty where a path means the same to this process as to Spark.

    def __init__(self, session: SparkSession) -> None:
        self.session = session

    @property
    @abstractmethod
    def slots(self) -> int:
        """How many tasks run at once on the executors that are up, and at least 1."""

    def count_slots(self) -> int:
        """Count the slots anew, as ``slots`` may be cached where counting takes a job."""
        return self.slots

    @property
    def slots_of_a_live_executor(self) -> int | None:
        return None

    def setting(self, name: str) -> str | None:
        """Return a setting, or ``None`` if it is unset or a managed server hides it."""
        with suppress(Exception):
            return self.session.conf.get(name, None)
        return None

    @property
    def encrypts(self) -> bool:
        """Whether Spark encrypts its scratch files."""
        return (self.setting(IO_ENCRYPTION) or "").strip().lower() == "true"

    def new_cipher(self) -> Cipher:
        return Cipher.new(encrypts=self.encrypts)

    def common_folder(self) -> Path | None:
        """Name a new scratch folder that the driver and all tasks reach, if there can be one."""
        return None

    @property
    @abstractmethod
    def driver_limits(self) -> tuple[float, float]:
        """The bytes that one job may return, and those of the driver's heap."""

    @abstractmethod
    def folder(self, path: str) -> SparkFolder: ...

    @abstractmethod
    def query_plans(self, frame: DataFrame) -> tuple[str, str]:
        """Return the text of a frame's analyzed plan, and that of its physical plan."""

    def streaming_query_id(self) -> str | None:
        """Return the id of the query whose ``foreachBatch`` function is running, where the session tells it."""
        return None

    @abstractmethod
    def add_package(self, name: str, archive: bytes) -> None:
        """Put a zip file on the path of every executor, present or future, unless it is there."""

    @abstractmethod
    def share(self, value: R) -> Shared[R]: ...

    @abstractmethod
    def run_tasks(self, function: Callable[[], R], tasks: int) -> list[R]:
        """Call ``function`` in that many tasks. It works where sparktrain cannot be imported, if ``function`` does."""

    @abstractmethod
    def fold(
        self, frame: DataFrame, names: Sequence[str], function: OfBatches[R], merge: Callable[[R, R], R]
    ) -> R | None:
        """Merge what ``function`` gives for each partition's batches of the named columns. There may be none."""

    @abstractmethod
    def failing_fast(self) -> AbstractContextManager[Refuse]:
        """Yield a function for tasks that meet bad data. It may end this thread's job, and raise the error here.

        It may also return, so the task must still hand its error back as a result.
        """

    @abstractmethod
    def own_jobs(self, run_id: str) -> AbstractContextManager[None]:
        """Run this thread's jobs under the session's settings, and cancel only them on an interrupt."""


def is_connect(session: SparkSession) -> bool:
    """Whether it is a Spark Connect session. Code outside this folder asks a ``Cluster`` for what it needs instead."""
    return any(base.__module__.startswith("pyspark.sql.connect") for base in type(session).__mro__)
