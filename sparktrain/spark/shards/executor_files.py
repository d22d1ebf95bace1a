"""A worker's shard files, as the tasks on an executor see them."""

from __future__ import annotations

import pickle
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.shards.checksums import Checksums
from sparktrain.data.shards.chunks import SPLITS, Contents, open_shards, write_shards
from sparktrain.data.shards.hold_out import HoldOut
from sparktrain.data.shards.scratch import PRIVATE, Cipher
from sparktrain.data.shards.shard import Shard
from sparktrain.errors import DataError
from sparktrain.kernels import library
from sparktrain.spark import latency, preloading, shortages, tasks
from sparktrain.spark.session.cluster import Shared

R = TypeVar("R")
WorkerTask = Callable[[int, Mapping[str, Shard]], R]


class MissingFilesError(Exception):
    """A task needs other files besides its shard, and its executor lacks them."""


def run_folder(run_id: str, choice: int = 0) -> Path:
    return tasks.local_folder(choice) / f"sparktrain-{run_id}"


@dataclass(frozen=True, eq=False)
class Handle:
    """What one worker's files hold, and on which executor."""

    executor: str
    contents: Contents | None = None
    error: DataError | None = None


@dataclass(frozen=True)
class ShardFiles:
    """A fit's files, as an executor sees them."""

    run_id: str
    encoder: Shared[Encoder]
    hold_out: HoldOut | None
    expected_rows: Sequence[int]
    is_compiled: bool  # Whether tasks on them run the compiled kernels.
    cipher: Cipher

    def folder(self, worker: int) -> Path:
        return run_folder(self.run_id, worker) / str(worker)

    def fill(self, worker: int, chunks: Iterable[bytes]) -> list[Handle]:
        preloading.finish()
        folder = self.folder(worker)
        if folder.exists():
            drain(chunks)
            return [Handle(_executor(), pickle.loads(self.cipher.decrypt((folder / "contents").read_bytes())))]
        with shortages.writing_to(tasks.local_folder(worker)), library.using(self.is_compiled):
            return [self._write(worker, folder, chunks)]

    def _write(self, worker: int, folder: Path, chunks: Iterable[bytes]) -> Handle:
        folder.parent.mkdir(PRIVATE, exist_ok=True)
        # The files appear whole or not at all, also when two attempts run at once.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, tasks.task_threads():
            staged = Path(scratch, "shard")
            try:
                contents = write_shards(
                    staged, self.encoder.value, self.hold_out, map(pickle.loads, chunks), self.cipher
                )
            except DataError as error:
                return Handle(_executor(), error=error)
            # When a shuffle's fetch fails, PySpark just ends the input. Such a part must not pass for the whole.
            splits = ["train"] if self.hold_out and self.hold_out.scores_training_rows else SPLITS
            if (found := sum(int(contents.rows[split].sum()) for split in splits)) != self.expected_rows[worker]:
                raise DataError(changed(worker, f"{found:,} where there were {self.expected_rows[worker]:,}"))
            (staged / "contents").write_bytes(self.cipher.encrypt(pickle.dumps(contents)))
            try:
                staged.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
        return Handle(_executor(), contents)

    def no_contents(self) -> Contents:
        """Return what the files of a worker with no rows would hold."""
        rows = {split: self.encoder.value.count_by_class() for split in SPLITS}
        return Contents(rows, {split: {} for split in SPLITS})

    def open(self, worker: int, chunks: Iterable[bytes] | None) -> dict[str, Shard] | None:
        preloading.finish()
        if chunks is not None:
            (handle,) = self.fill(worker, chunks)
            if handle.error is not None:
                raise handle.error
        folder = self.folder(worker)
        return open_shards(folder, self.cipher) if folder.exists() else None


@dataclass(frozen=True)
class TaskOutcome(Generic[R]):
    value: R
    executors: frozenset[str] = frozenset()
    missed: frozenset[int] = frozenset()
    checksums: Mapping[int, int] = field(default_factory=dict)  # Of the rows that each worker used.
    displaced: frozenset[int] = frozenset()  # The workers that did not run where their handles were made.


@dataclass(frozen=True)
class ShardTask(Generic[R]):
    """Runs a task on each worker's files. Its input is that worker's handle or, after a miss, its chunks."""

    files: ShardFiles
    task: WorkerTask[R]
    empty: R
    has_chunks: bool

    def __call__(self, worker: int, records: Iterable[Any]) -> TaskOutcome[R]:
        shards = self.files.open(worker, records if self.has_chunks else None)
        outcome = TaskOutcome(self.empty, missed=frozenset([worker]))
        if shards is not None:
            checksums = {worker: checksum_of(shards)}
            with library.using(self.files.is_compiled), suppress(MissingFilesError):
                outcome = TaskOutcome(self.task(worker, shards), frozenset([_executor()]), checksums=checksums)
        # Unread input would cost the Python worker.
        others = [record for record in records if isinstance(record, Handle) and record.executor != _executor()]
        return replace(outcome, displaced=frozenset([worker] if others else []))


def combined(merge: Callable[[R, R], R], one: TaskOutcome[R], other: TaskOutcome[R]) -> TaskOutcome[R]:
    checksums = {**one.checksums, **other.checksums}
    executors, missed, displaced = (
        one.executors | other.executors,
        one.missed | other.missed,
        one.displaced | other.displaced,
    )
    return TaskOutcome(merge(one.value, other.value), executors, missed, checksums, displaced)


def checksum_of(shards: Mapping[str, Shard]) -> int:
    return total_checksum({split: shard.checksums for split, shard in shards.items()})


def total_checksum(by_split: Mapping[str, Checksums]) -> int:
    return sum(sums.get("order", 0) + sums.get("rows", 0) for sums in by_split.values())


def changed(worker: int, found: str) -> str:
    return (
        f"Spark rebuilt worker {worker}'s lost rows, and got {found}. The query's source changed, or the query is not "
        "deterministic. Write the frame to a table or checkpoint it, and fit on that."
    )


def drain(records: Iterable[object]) -> None:
    for _ in records:
        pass


def _executor() -> str:
    return f"{socket.gethostname()}:{tasks.local_folder()}"


def delete_files(run_id: str, linger: float) -> str:
    latency.shorten()
    for folder in tasks.local_folders():
        shutil.rmtree(folder / f"sparktrain-{run_id}", ignore_errors=True)
    time.sleep(linger)  # Holding the slot sends the job's other tasks to other executors.
    return _executor()
