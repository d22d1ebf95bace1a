"""Encoded rows as serving holds them: with no sparse matrix, and no flag for each category.

Code on such rows runs on NumPy's arrays, and also on the symbols that record an ONNX graph. So it changes no array by
index, branches on no value, and leaves the number of rows as -1 in a ``reshape``. The functions here are those that
NumPy has no call for that a symbol could take over.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any  # A NumPy array or a symbol.
Weights = Callable[[Array], Array]  # Gives a row of weights for each of some features.


def take(table: np.ndarray, keys: Array) -> Array:
    """The table's rows. -1 is the last."""
    return table.take(keys, axis=0) if isinstance(keys, np.ndarray) else keys.rows_of(table)


def positions(rising: np.ndarray, keys: Array) -> Array:
    """Each key's place among the rising ones, of which there is at least one; or -1."""
    if not isinstance(keys, np.ndarray):
        return keys.positions_in(rising)
    places = np.minimum(rising.searchsorted(keys.astype(rising.dtype, copy=False)), len(rising) - 1)
    return np.where(rising.take(places) == keys, places, -1)


def ranks(edges: np.ndarray, values: Array) -> Array:
    """For each of a row's values, how many of its own rising row of ``edges`` it has reached."""
    return (values[:, :, None] >= edges).sum(axis=2) if isinstance(values, np.ndarray) else values.ranks_among(edges)


def scattered(keys: Array, weights: Array, width: int) -> Array:
    """Dense rows that have each weight added at its key."""
    if not isinstance(keys, np.ndarray):
        return keys.scattered(weights, width)
    dense = np.zeros((len(keys), width), np.float32)
    np.add.at(dense, (np.arange(len(keys))[:, None], keys), weights)
    return dense


class Entries(NamedTuple):
    """One wide column's features, counted from its own first. Both arrays have the shape (rows, entries)."""

    keys: Array | None  # Without them, there is a weight for each feature.
    weights: Array

    def times(self, weights_of: Weights, features: range) -> Array:
        if self.keys is None:
            return self.weights @ weights_of(np.arange(features.start, features.stop))
        return (self.weights[:, None] @ weights_of(self.keys + features.start))[:, 0]


class Compact(NamedTuple):
    """A part that the rows do not have is ``None``."""

    numbers: Array
    flags: Array  # Those of numbers and dates.
    codes: Array  # For each column of categories, the flag that it sets, or -1.
    wide: Sequence[Entries]  # Ids, hashed columns and sparse vectors.


class Layout(NamedTuple):
    """Where the parts of ``Compact`` rows stand among the encoded features."""

    numbers: np.ndarray
    flags: np.ndarray
    codes: np.ndarray  # Each column's first flag.
    wide: Sequence[range]
    width: int

    def product(self, weights_of: Weights) -> Callable[[Compact], Array]:
        """The function that multiplies rows by a matrix of weights."""
        of_numbers, of_flags = weights_of(self.numbers), weights_of(self.flags)

        def multiplied(rows: Compact) -> Array:
            terms = [each.times(weights_of, features) for each, features in zip(rows.wide, self.wide, strict=True)]
            terms += [x @ own for x, own in ((rows.numbers, of_numbers), (rows.flags, of_flags)) if x is not None]
            if rows.codes is not None:
                terms.append(flags_set(rows.codes, self.codes).times(weights_of, range(self.width)))
            return sum(terms[1:], terms[0])

        return multiplied

    def dense(self, rows: Compact) -> Array:
        """The matrix that ``Input.encode`` gives."""
        parts = [(x, at) for x, at in ((rows.numbers, self.numbers), (rows.flags, self.flags)) if x is not None]
        for (keys, weights), features in zip(rows.wide, self.wide, strict=True):
            parts.append((weights if keys is None else scattered(keys, weights, len(features)), np.array(features)))
        if rows.codes is not None:
            places = np.setdiff1d(np.arange(self.width), np.concatenate([np.arange(0), *(at for _, at in parts)]))
            parts.append((scattered(*flags_set(rows.codes, places.searchsorted(self.codes)), len(places)), places))
        order = np.argsort(np.concatenate([at for _, at in parts]))
        return np.concatenate([x for x, _ in parts], axis=1).take(order, axis=1)


def flags_set(codes: Array, firsts: np.ndarray) -> Entries:
    return Entries(np.maximum(codes, 0) + firsts, (codes >= 0).astype(np.float32))
