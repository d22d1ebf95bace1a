"""The order in which an epoch visits a shard's rows."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from sparktrain.data.indexing import ranges
from sparktrain.randomness import generator

WINDOW_ROWS = 32_768
STRIPES = 512


class ShuffledOrder:
    """A permutation of ``rows`` rows, any stretch of which costs the same however many rows there are.

    The rows are cut into equal stripes, and each stripe is rotated at random. A window takes the next run of rows
    from every stripe, and shuffles them. Every window is thus a fair sample even of sorted rows, and is read in few
    pieces. Up to ``WINDOW_ROWS`` rows, this is a plain shuffle.
    """

    def __init__(self, rows: int, *, seed: int, shuffle: int, worker: int) -> None:
        self._seed, self._shuffle, self._worker = seed, shuffle, worker
        self._windows = max(1, -(-rows // WINDOW_ROWS))
        edges = np.arange(STRIPES + 1) * rows // STRIPES
        self._starts, self._lengths = edges[:-1], np.diff(edges)
        random = generator(seed, "stripes", epoch=shuffle, worker=worker)
        self._rotations = random.integers(np.maximum(self._lengths, 1))
        self._latest: tuple[int, int, np.ndarray] | None = None

    def between(self, start: int, stop: int) -> np.ndarray:
        """The rows at the positions from ``start`` up to ``stop``."""
        return np.concatenate([np.zeros(0, np.int64), *self._pieces(start, stop)])

    def runs(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The first rows and the lengths of runs that hold the rows ``between`` those positions, and a few more."""
        before = self._taken_before(self._window_at(start))
        lengths = self._taken_before(self._window_at(stop - 1) + 1) - before
        firsts = (before + self._rotations) % np.maximum(self._lengths, 1)
        to_the_end = np.minimum(lengths, self._lengths - firsts)
        return np.r_[self._starts + firsts, self._starts], np.r_[to_the_end, lengths - to_the_end]

    def _window_at(self, position: int) -> int:
        return bisect_right(range(self._windows), position, key=self._first_position) - 1

    def _pieces(self, start: int, stop: int) -> Iterator[np.ndarray]:
        while start < stop:
            if self._latest is None or not self._latest[0] <= start < self._latest[1]:
                index = self._window_at(start)
                self._latest = self._first_position(index), self._first_position(index + 1), self._window(index)
            first, end, rows = self._latest
            yield rows[start - first : stop - first]
            start = end

    def _taken_before(self, window: int) -> np.ndarray:
        return self._lengths * window // self._windows

    def _first_position(self, window: int) -> int:
        return int(self._taken_before(window).sum())

    def _window(self, index: int) -> np.ndarray:
        before = self._taken_before(index)
        runs = self._taken_before(index + 1) - before
        within = ranges(before + self._rotations, runs) % np.repeat(self._lengths, runs)
        rows = np.repeat(self._starts, runs) + within
        generator(self._seed, "window", epoch=self._shuffle, round=index, worker=self._worker).shuffle(rows)
        return rows
