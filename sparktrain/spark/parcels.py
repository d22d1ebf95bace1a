"""Pickles whose large arrays travel apart from them, so that they are copied as seldom as possible."""

from __future__ import annotations

import pickle
import shutil
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sparktrain.data.shards.scratch import PRIVATE
from sparktrain.spark import shortages

_LEAST_BYTES_IN_A_FILE = 2**18


def parts_of(value: object, least_bytes: int) -> list[memoryview]:
    """The value's pickle, and then the memory of each array of that size or more, which it leaves out."""
    apart: list[memoryview] = []

    def is_kept_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= least_bytes:
            apart.append(buffer.raw())
        return not is_large

    return [memoryview(pickle.dumps(value, 5, buffer_callback=is_kept_inside)), *apart]


class Pickled:
    """It unpickles straight into the value of which these are the parts, also where sparktrain cannot be imported."""

    def __init__(self, data: bytes, apart: Sequence[object] = ()) -> None:
        self._data, self._apart = data, apart

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(pickle.loads, buffers=self._apart), (self._data,)


class _InAFile:
    def __init__(self, folder: Path, memory: memoryview) -> None:
        self._path = folder / uuid.uuid4().hex
        with shortages.writing_to(folder):
            folder.mkdir(PRIVATE, exist_ok=True)
            self._path.write_bytes(memory)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.memmap, (str(self._path), "u1", "c")  # Copied on write, and so never read as a whole.


def through(folder: Path | None, value: object) -> Any:
    """What unpickles into the value. Given a folder that the reader reaches, large arrays go there and skip the JVM."""
    if folder is None:
        return value
    data, *apart = parts_of(value, _LEAST_BYTES_IN_A_FILE)
    return Pickled(bytes(data), [_InAFile(folder, memory) for memory in apart])


def remove(folder: Path | None) -> None:
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
