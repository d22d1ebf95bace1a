"""Counts of rows by a 64-bit key, in bounded space. They are the same in whatever order rows are added and merged."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from sparktrain.kernels import hashes as kernels

MOST_BINS, SAMPLED_KEYS = 2**14, 2**10


@dataclass(frozen=True, eq=False)
class Tally:
    """Distinct keys in rising order, each with its number of rows, and the lowest and highest value of those rows."""

    keys: np.ndarray
    rows: np.ndarray
    low: np.ndarray
    high: np.ndarray
    shift: int = 0  # So many of each key's last bits are cleared, which makes it the start of a bin.

    @classmethod
    def of(cls, keys: np.ndarray, values: np.ndarray, earlier: Tally | None = None) -> Tally:
        """The tally of those rows, and of any earlier ones."""
        rows = cls(keys, np.ones(len(keys), np.int64), values, values)
        return rows._grouped() if earlier is None else earlier.merge(rows)

    def __len__(self) -> int:
        return len(self.keys)

    def merge(self, other: Tally) -> Tally:
        keys, rows, low, high = (np.concatenate(pair) for pair in zip(self._arrays, other._arrays, strict=True))
        return Tally(keys, rows, low, high, max(self.shift, other.shift))._grouped()

    def sampled(self) -> Tally:
        """Only the lowest keys. If keys are hashes, these are a fair sample of them, each with all its rows."""
        keys, rows, low, high = (array[:SAMPLED_KEYS].copy() for array in self._arrays)
        return Tally(keys, rows, low, high)

    def binned(self) -> Tally:
        """Neighbouring keys joined into the narrowest bins of which there are at most ``MOST_BINS``."""
        if len(self) <= MOST_BINS:
            return self
        gap = np.partition(self.keys[1:] ^ self.keys[:-1], -MOST_BINS)[-MOST_BINS]
        return replace(self, shift=int(gap).bit_length())._grouped()

    def bins_of(self, keys: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.keys, keys, side="right") - 1

    @property
    def _arrays(self) -> list[np.ndarray]:
        return [self.keys, self.rows, self.low, self.high]

    def _grouped(self) -> Tally:
        keys = self.keys >> np.uint64(self.shift) << np.uint64(self.shift) if self.shift else self.keys
        cells, found = np.zeros(2 << len(self).bit_length(), np.int32), np.empty((len(self), 4), np.uint64)
        if kernels.tally(keys, self.rows.view(np.uint64), self.low, self.high, cells, found):
            keys, rows, low, high = found.take(np.argsort(found[: cells[0], 0]), axis=0).T.copy()
            return Tally(keys, rows.view(np.int64), low, high, self.shift)
        keys, codes = np.unique(keys, return_inverse=True)
        low, high = np.full(len(keys), 2**64 - 1, np.uint64), np.zeros(len(keys), np.uint64)
        np.minimum.at(low, codes, self.low)
        np.maximum.at(high, codes, self.high)
        return Tally(keys, np.bincount(codes, self.rows).astype(np.int64), low, high, self.shift)


def sample_of(hashes: np.ndarray, values: np.ndarray, earlier: Tally | None) -> Tally:
    """``Tally.of(hashes, values, earlier).sampled()``, without counting the rows whose hashes are too high."""
    if earlier is not None and len(earlier) == SAMPLED_KEYS:
        low = np.flatnonzero(hashes <= earlier.keys[-1])
        hashes, values = hashes.take(low), values.take(low)
    return Tally.of(hashes, values, earlier).sampled()
