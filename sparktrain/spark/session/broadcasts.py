"""Broadcasts of any size. A JVM needs heap for all of one broadcast, but spills earlier ones to disk."""

from __future__ import annotations

import os
import pickle
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from sparktrain.spark import parcels, shortages
from sparktrain.spark.session.cluster import Shared

if TYPE_CHECKING:
    from pyspark import SparkContext  # A Connect client may have none.

R = TypeVar("R")
_BLOCK_BYTES = 32 * 2**20


class _WithFiles(Generic[R]):
    def __init__(self, shared: Shared[R], folder: Path) -> None:
        self._shared, self._folder = shared, folder

    @property
    def value(self) -> R:
        return self._shared.value

    def destroy(self) -> None:
        parcels.remove(self._folder)
        self._shared.destroy()


def share(context: SparkContext, value: R, folder: Path | None) -> Shared[R]:
    """Broadcast a value. Its large arrays go through ``folder``, if there is one that the tasks reach too."""
    with ExitStack() as undo:
        undo.callback(parcels.remove, folder)
        parts = parcels.parts_of(parcels.through(folder, value), _BLOCK_BYTES // 4)
        is_small = len(parts) == 1 and len(parts[0]) <= _BLOCK_BYTES
        shared = _broadcast(context, parcels.Pickled(bytes(parts[0]))) if is_small else _in_blocks(context, parts)
        undo.pop_all()
    return _WithFiles(shared, folder) if folder and folder.exists() else shared


def _in_blocks(context: SparkContext, parts: list[memoryview]) -> Shared[Any]:
    class InBlocks:  # Nested, so that it travels by value to executors that cannot import sparktrain.
        def __init__(self, blocks: list[list[Shared[list[Any]]]]) -> None:
            self._blocks = blocks

        @property
        def value(self) -> Any:
            """Join and unpickle the blocks, once in each process.

            A Python worker keeps each broadcast's list for later tasks. The first keeps the value of them all.
            """
            kept = self._blocks[0][0].value
            if len(kept) == 1:
                data, *apart = (bytearray().join(block.value.pop() for block in part) for part in self._blocks)
                kept += None, pickle.loads(data, buffers=apart)
            return kept[1]

        def destroy(self) -> None:
            for part in self._blocks:
                for block in part:
                    block.destroy()

    with ExitStack() as undo:
        blocks: list[list[Shared[Any]]] = [[] for _ in parts]
        shared = InBlocks(blocks)
        undo.callback(shared.destroy)
        for own, part in zip(blocks, parts, strict=True):
            for at in range(0, len(part), _BLOCK_BYTES):
                own.append(_broadcast(context, [bytes(part[at : at + _BLOCK_BYTES])]))
        undo.pop_all()
    return shared


def _broadcast(context: SparkContext, value: object) -> Shared[Any]:
    """Broadcast a value. Unlike ``context.broadcast``, it leaves no file behind when it fails."""
    from pyspark import Broadcast

    made: Any = Broadcast.__new__(Broadcast)
    try:
        with shortages.writing_to(context._temp_dir):
            made.__init__(context, value, context._pickled_broadcast_vars)
    except Exception:
        with suppress(AttributeError, OSError):
            os.truncate(made._path, 0)  # The exception keeps the file open.
            os.remove(made._path)
        raise
    return made
