"""Where saved files go. Folders that are reached through Spark are in ``spark/session/``."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import pyarrow as pa
import pyarrow.parquet as pq


class DamagedError(ValueError):
    """A saved model's files are not what was written."""


class Folder(Protocol):
    path: str

    def exists(self) -> bool: ...

    def names(self) -> list[str]:
        """What the folder holds; nothing if it does not exist."""

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, data: bytes) -> None:
        """A write that fails leaves any earlier file of that name as it was, and no other."""

    def delete(self, name: str) -> None:
        """Delete a file, or a folder with all that it holds. The name ``""`` is this folder itself."""


class LocalFolder:
    def __init__(self, path: str) -> None:
        self.path, self._path = path, Path(path).expanduser()

    def exists(self) -> bool:
        return self._path.exists()

    def names(self) -> list[str]:
        if self._path.is_file():
            raise NotADirectoryError(f"{self._path} is a file, but a model is a folder. Give the folder's path.")
        return os.listdir(self._path) if self._path.exists() else []

    def read(self, name: str) -> bytes:
        return read_local(self._path / name)

    def write(self, name: str, data: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        partial = self._path / f".{name}.partial"
        try:
            partial.write_bytes(data)
            partial.replace(self._path / name)
        finally:
            with suppress(OSError):
                partial.unlink()

    def delete(self, name: str) -> None:
        path = self._path / name
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def is_uri(path: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", path))


def read_local(path: Path) -> bytes:
    """Spark Connect can write only tables, so a file that it wrote is a folder of numbered pieces in Parquet."""
    if not path.is_dir():
        return path.read_bytes()
    try:
        return b"".join(pq.read_table(path).sort_by("piece")["record"].to_pylist())
    except (pa.ArrowException, KeyError, OSError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None
