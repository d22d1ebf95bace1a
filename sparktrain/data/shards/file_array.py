"""An array in a file, of which a reader takes scattered runs of rows."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np

from sparktrain.data.indexing import take_runs
from sparktrain.data.shards.scratch import Cipher

# A mapping counts against Spark's cap on a Python worker, and its pages against YARN's. So large files are not mapped.
LARGEST_MAPPED_BYTES = 128 * 2**20
_LARGEST_GAP_BYTES = 4096  # Reading through a smaller gap costs less than another system call.
_BYTES_IN_A_HINT = 128 * 2**10  # Linux cuts a longer one short.


class FileArray:
    def __init__(self, path: Path, dtype: str, shape: list[int], cipher: Cipher, nonce: bytes) -> None:
        self._cipher, self._nonce = cipher, nonce
        self._path, self._dtype, self._row_shape = path, np.dtype(dtype), tuple(shape[1:])
        self._row_bytes = self._dtype.itemsize * math.prod(self._row_shape)
        self.rows, self.nbytes = shape[0], shape[0] * self._row_bytes
        self._mapped: np.ndarray | None = None
        if not self.nbytes:
            self._mapped = np.zeros(shape, dtype)
        elif self.nbytes <= LARGEST_MAPPED_BYTES:
            self._mapped = np.asarray(np.memmap(path, dtype, "r", shape=tuple(shape)))

    @property
    def is_streamed(self) -> bool:
        return self._mapped is None

    def take(self, starts: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
        """A copy of the runs that begin at ``starts``, one after another. Without ``lengths``, each is one row."""
        source, in_source = self._mapped, starts
        if source is None:
            firsts, counts, span = self._spans(starts, lengths)
            source, places = np.empty((counts.sum(), *self._row_shape), self._dtype), np.cumsum(counts) - counts
            self._read(source, firsts, places, counts)
            in_source = starts + (places - firsts).take(span)
        rows = source.take(in_source, axis=0) if lengths is None else take_runs(source, in_source, lengths)
        self._cipher.decrypt_runs(self._nonce, rows, starts, lengths)
        return rows

    def prefetch(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Have the kernel read those runs from the disk while training goes on."""
        if self.is_streamed and hasattr(os, "posix_fadvise"):
            firsts, counts = (span * self._row_bytes for span in self._spans(starts, lengths)[:2])
            with open(self._path, "rb", buffering=0) as file:
                for first, end in zip(firsts.tolist(), (firsts + counts).tolist(), strict=True):
                    for at in range(first, end, _BYTES_IN_A_HINT):
                        os.posix_fadvise(file.fileno(), at, min(end - at, _BYTES_IN_A_HINT), os.POSIX_FADV_WILLNEED)

    def _spans(self, starts: np.ndarray, lengths: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first rows and the lengths of few stretches that cover the runs, in the file's order, and each run's."""
        if not len(starts):
            return starts, starts, starts
        order = np.argsort(starts)
        firsts = starts[order]
        ends = np.maximum.accumulate(firsts + (1 if lengths is None else lengths[order]))
        is_apart = (firsts[1:] - ends[:-1]) * self._row_bytes > _LARGEST_GAP_BYTES
        firsts, span = firsts[np.append(True, is_apart)], np.empty(len(starts), np.intp)
        span[order] = np.cumsum(np.append(False, is_apart))
        return firsts, ends[np.append(is_apart, True)] - firsts, span

    def _read(self, into: np.ndarray, firsts: np.ndarray, places: np.ndarray, counts: np.ndarray) -> None:
        memory = into.reshape(-1).view(np.uint8).data
        with open(self._path, "rb", buffering=0) as file:
            for first, place, size in (np.stack([firsts, places, counts], axis=1) * self._row_bytes).tolist():
                file.seek(first)
                if file.readinto(memory[place : place + size]) != size:
                    raise OSError(f"The shard file {self._path} was cut short. Check the disk under spark.local.dir.")
