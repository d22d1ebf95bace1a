"""Row tables on the tree exchange. Each executor keeps them in files, and a round brings only the rows that changed."""

from __future__ import annotations

import fcntl
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from sparktrain.models.row_table import RowTable
from sparktrain.spark import shortages, tasks
from sparktrain.spark.session.cluster import Shared
from sparktrain.spark.shards.executor_files import MissError, run_folder
from sparktrain.training.tables import Arrays, Tables, write


class _MappedTables(Tables):
    """All of an executor's workers share the files' pages, until they write to one."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._folder, self._names = folder, names
        super().__init__(_mapped(folder, names, "r"))

    def private(self) -> dict[str, Arrays]:
        return _mapped(self._folder, self._names, "c")


@dataclass(frozen=True, kw_only=True)
class TableUpdate:
    """Makes an executor's files those of ``version``. Unless ``rows`` are whole, they must be of the one before."""

    run_id: str
    version: int
    rows: Shared[Sequence[RowTable]]
    is_whole: bool

    def open(self) -> Tables:
        """Only an executor's first task reads the rows. One that is cut short leaves the version, and is repeated."""
        folder = run_folder(self.run_id) / "tables"
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "wb") as lock, shortages.writing_to(tasks.local_folder()):
            fcntl.flock(lock, fcntl.LOCK_EX)
            version, names = json.loads(note.read_text()) if (note := folder / "version").exists() else (-2, [])
            if version != self.version:
                if not (version < self.version if self.is_whole else version == self.version - 1):
                    raise MissError  # A task that Spark gave up on may also come late, and must not undo a commit.
                if self.is_whole:
                    note.unlink(missing_ok=True)
                    names = _write_whole(folder, self.rows.value)
                else:
                    write(_mapped(folder, names, "r+"), self.rows.value)
                (folder / "next").write_text(json.dumps([self.version, names]))
                (folder / "next").rename(note)
            return _MappedTables(folder, names)


def _write_whole(folder: Path, tables: Sequence[RowTable]) -> list[str]:
    """By a rename, as a task may still have the earlier files mapped."""
    for number, table in enumerate(tables):
        for part, array in enumerate((table.values, table.optimizer_states[0])):
            np.save(folder / "next.npy", array)
            (folder / "next.npy").rename(folder / f"{number}-{part}.npy")
    return [each.name for each in tables]


def _mapped(folder: Path, names: Sequence[str], mode: Literal["r", "r+", "c"]) -> dict[str, Arrays]:
    def array(number: int, part: int) -> np.ndarray:
        return np.asarray(np.load(folder / f"{number}-{part}.npy", mode))

    return {name: (array(number, 0), array(number, 1)) for number, name in enumerate(names)}
