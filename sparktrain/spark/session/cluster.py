"""What sparktrain asks of a Spark session. A classic one answers with RDDs, and a Connect one with DataFrames."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Generic, Protocol, TypeVar

from pyspark.sql import DataFrame, SparkSession

R = TypeVar("R")
V = TypeVar("V", covariant=True)


class Shared(Protocol, Generic[V]):
    """A value that tasks can read."""

    @property
    def value(self) -> V: ...

    def destroy(self) -> None: ...


class Cluster(ABC):
    how_to_ship: str

    def __init__(self, session: SparkSession) -> None:
        self.session = session

    @property
    @abstractmethod
    def slots(self) -> int:
        """Spark's default parallelism."""

    @property
    @abstractmethod
    def task_slots(self) -> int:
        """The same, unless a task takes several cores or a GPU. Then, how many run at once."""

    @property
    def slots_of_a_live_executor(self) -> int | None:
        return None

    def setting(self, name: str) -> str | None:
        """A managed server may hide it."""
        with suppress(Exception):
            return self.session.conf.get(name, None)
        return None

    @property
    @abstractmethod
    def driver_limits(self) -> tuple[float, float]:
        """In bytes: what one job may return, and the driver's heap."""

    @abstractmethod
    def add_package(self, name: str, archive: bytes) -> None:
        """Put a zip file on the path of every executor, present or future, unless it is there."""

    @abstractmethod
    def share(self, value: R) -> Shared[R]: ...

    @abstractmethod
    def run_tasks(self, function: Callable[[], R], tasks: int) -> list[R]:
        """It must work where sparktrain cannot be imported, if ``function`` does."""

    @abstractmethod
    def fold(self, records: DataFrame, merge: Callable[[R, R], R], empty: R) -> R:
        """Merge the values that are pickled in a frame's one column."""

    @abstractmethod
    def own_jobs(self, run_id: str) -> AbstractContextManager[None]:
        """Cancels the jobs that this thread starts inside it, and no others, on an interrupt."""


def is_connect(frame_or_session: DataFrame | SparkSession) -> bool:
    return any(each.__module__.startswith("pyspark.sql.connect") for each in type(frame_or_session).__mro__)
