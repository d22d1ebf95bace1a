"""What workers did to the rows that they touched, and the one rule for merging it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sparktrain.data.indexing import united
from sparktrain.serialization import storable


@storable
@dataclass(frozen=True, eq=False)
class ChangedRows:
    """For each of the rising ``keys``: the sums of the changes to its row and its squares, and who made any."""

    keys: np.ndarray
    values: np.ndarray
    squares: np.ndarray
    workers: np.ndarray

    def between(self, start: int, stop: int) -> ChangedRows:
        own = slice(*np.searchsorted(self.keys, [start, stop]))
        return ChangedRows(self.keys[own], self.values[own], self.squares[own], self.workers[own])

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all() and np.isfinite(self.squares).all())

    @property
    def step(self) -> np.ndarray:
        """The sum over the root of the workers. A mean would slow rare rows, and a sum overshoots on popular ones."""
        return self.values / np.sqrt(self.workers.astype(self.values.dtype))[:, None]


@dataclass(frozen=True, eq=False)
class RowChanges:
    """One table's changes. They are added up only when they are read or sent, and in float64, so order hardly tells."""

    parts: Sequence[ChangedRows]

    def merge(self, other: RowChanges) -> RowChanges:
        return RowChanges([*self.parts, *other.parts])

    @cached_property
    def total(self) -> ChangedRows:
        if len(self.parts) == 1:
            return self.parts[0]
        keys, places = united([each.keys for each in self.parts])
        values, squares = np.zeros((len(keys), self.parts[0].values.shape[1])), np.zeros(len(keys))
        workers, start = np.zeros(len(keys), np.int32), 0
        for part in self.parts:
            own, start = places[start : start + len(part.keys)].astype(np.intp), start + len(part.keys)
            values[own] += part.values
            squares[own] += part.squares
            workers[own] += part.workers
        return ChangedRows(keys, values, squares, workers)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowChanges, ([self.total],)
