"""A hash table that takes many keys at once. Its memory follows the keys that it holds."""

from __future__ import annotations

import numpy as np

from sparktrain.kernels import keys as kernels


class KeyTable:
    """Gives each key a row of ``columns`` numbers. Rows stand in the order in which their keys came."""

    def __init__(self, columns: int) -> None:
        self._size = 0
        self._keys, self._rows = np.zeros(0, np.int64), np.zeros((0, columns))
        self._reserve(512)

    @property
    def keys(self) -> np.ndarray:
        return self._keys[: self._size]

    @property
    def rows(self) -> np.ndarray:
        return self._rows[: self._size]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row number, or -1."""
        if kernels.find(self._cells, self._keys, self._bits, keys, found := np.empty(len(keys), np.int64)):
            return found
        places = self._places(keys)
        found = self._cells.take(places).astype(np.intp)
        open = np.flatnonzero((self._keys.take(found) != keys) & (found >= 0))
        places = places.take(open)
        while len(open):
            places += 1
            found[open] = numbers = self._cells.take(places, mode="wrap")
            is_other = (self._keys.take(numbers) != keys.take(open)) & (numbers >= 0)
            open, places = open[is_other], places[is_other]
        return found

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """A copy of those rows. The last one is never given to a key, so -1 reads zeros."""
        rows = np.empty((len(numbers), self._rows.shape[1]))
        return rows if kernels.copy_rows(self._rows, numbers, rows, False) else self._rows.take(numbers, axis=0)

    def write(self, keys: np.ndarray, numbers: np.ndarray, rows: np.ndarray) -> None:
        """Set the rows of distinct keys, whose ``numbers`` from ``find`` are completed in place."""
        if len(new := np.flatnonzero(numbers < 0)):
            if self._size + len(new) >= len(self._keys):
                self._reserve(self._size + len(new))
            numbers[new] = np.arange(self._size, self._size + len(new))
            self._keys[self._size : self._size + len(new)] = keys.take(new)
            self._size += len(new)
            self._enter(self._size - len(new))
        if kernels.copy_rows(self._rows, numbers, rows, True):
            return
        whole = np.dtype((np.void, self._rows.strides[0]))  # Assigning by rows is several times slower.
        self._rows.view(whole)[:, 0][numbers] = np.ascontiguousarray(rows, np.float64).view(whole)[:, 0]

    def _reserve(self, keys: int) -> None:
        self._bits = keys.bit_length() + 2
        earlier = self.keys, self.rows
        self._keys, self._rows = (np.zeros((2 ** (self._bits - 2), *each.shape[1:]), each.dtype) for each in earlier)
        self.keys[:], self.rows[:] = earlier
        self._cells = np.full(2**self._bits, -1, np.int32)
        self._enter(0)

    def _enter(self, first: int) -> None:
        """Give cells to the keys from ``first`` on. Of those that want one free cell, the losers try the next."""
        if kernels.enter(self._cells, self.keys, self._bits, first):
            return
        numbers, places = np.arange(first, self._size), self._places(self.keys[first:])
        while len(numbers):
            is_free = self._cells.take(places) < 0
            self._cells[places[is_free]] = numbers[is_free]
            lost = np.flatnonzero(self._cells.take(places) != numbers)
            numbers, places = numbers.take(lost), (places.take(lost) + 1) & (len(self._cells) - 1)

    def _places(self, keys: np.ndarray) -> np.ndarray:
        mixed = keys.view(np.uint64) * kernels.HASH_MULTIPLIER
        mixed >>= np.uint64(64 - self._bits)
        return mixed.view(np.int64)
