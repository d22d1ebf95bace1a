"""Statistics of columns that merge across batches and workers."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.dataset import Matrix
from sparktrain.kernels import encoding as kernels
from sparktrain.serialization import storable


@storable
@dataclass(frozen=True, eq=False)
class Moments:
    """For each feature, in float64, over its values that are not NaN."""

    count: np.ndarray
    mean: np.ndarray
    spread: np.ndarray  # The sum of squares about the mean, which stays exact when the mean is huge.
    low: np.ndarray
    high: np.ndarray
    nonzero: np.ndarray

    @classmethod
    def of(cls, matrix: Matrix) -> Moments:
        if not isinstance(matrix, np.ndarray):
            return cls._of_sparse(matrix)
        if kernels.column_moments(matrix, found := _of_nothing(matrix.shape[1])):
            return cls(*found)
        low, high = matrix.min(axis=0).astype(np.float64), matrix.max(axis=0).astype(np.float64)
        if np.isnan(low).any():
            return cls.side_by_side([cls._of_present(column[~np.isnan(column)]) for column in matrix.T])
        centred = matrix.astype(np.float64)
        mean = centred.mean(axis=0)
        centred -= mean
        count = np.full(len(mean), float(len(matrix)))
        nonzero = (matrix != 0).sum(axis=0, dtype=np.int32).astype(np.float64)
        return cls(count, mean, np.square(centred, out=centred).sum(axis=0), low, high, nonzero)

    @classmethod
    def _of_present(cls, values: np.ndarray) -> Moments:
        if len(values):
            return cls.of(values[:, None])
        return cls(*_of_nothing(1))

    @classmethod
    def _of_sparse(cls, matrix: Matrix) -> Moments:
        (rows, width), columns, values = matrix.shape, matrix.indices, matrix.data.astype(np.float64)
        stored = np.bincount(columns, minlength=width).astype(np.float64)
        mean = np.bincount(columns, values, width) / rows
        spread = np.bincount(columns, (values - mean[columns]) ** 2, width) + (rows - stored) * mean**2
        low, high = np.where(stored < rows, 0, np.inf), np.where(stored < rows, 0, -np.inf)
        np.minimum.at(low, columns, values)
        np.maximum.at(high, columns, values)
        return cls(np.full(width, float(rows)), mean, spread, low, high, stored)

    @classmethod
    def of_groups(cls, groups: np.ndarray, values: np.ndarray, size: int) -> Moments:
        """For each of ``size`` groups. Each value's group is given by its number."""
        if kernels.group_moments(groups, values, found := _of_nothing(size)):
            return cls(*found)
        count, (low, high) = (
            np.bincount(groups, minlength=size).astype(np.float64),
            _extremes(groups, values, values, size),
        )
        mean = np.where(low == high, low, np.bincount(groups, values, size) / np.maximum(count, 1))
        spread = np.bincount(groups, np.square(values - mean.take(groups)), size)
        return cls(count, mean, spread, low, high, np.bincount(groups, values != 0, size))

    @classmethod
    def of_copies(cls, value: np.ndarray, count: int) -> Moments:
        return cls(*np.array([[count], [value], [0], [value], [value], [count * (value != 0)]], np.float64))

    @classmethod
    def side_by_side(cls, parts: list[Moments]) -> Moments:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, features: slice | np.ndarray) -> Moments:
        return Moments(*(each[features] for each in vars(self).values()))

    def __setitem__(self, feature: int, one: Moments) -> None:
        for name, each in vars(self).items():
            each[feature] = getattr(one, name)[0]

    def pooled(self, groups: np.ndarray | None = None, size: int = 1) -> Moments:
        """As if the features of each group, or else all features, were one."""
        groups = np.zeros(len(self), np.intp) if groups is None else groups
        count, nonzero = (np.bincount(groups, each, size).astype(np.float64) for each in (self.count, self.nonzero))
        low, high = _extremes(groups, self.low, self.high, size)
        mean = np.bincount(groups, self.count * self.mean, size) / np.where(count > 0, count, 1)
        mean = np.where(low == high, low, mean)
        spread = np.bincount(groups, self.spread + self.count * np.square(self.mean - mean.take(groups)), size)
        return Moments(count, mean, spread.astype(np.float64), low, high, nonzero)

    def merge(self, other: Moments) -> Moments:
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        return Moments(
            count,
            self.mean + gap * share,
            self.spread + other.spread + gap**2 * self.count * share,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.nonzero + other.nonzero,
        )

    @property
    def range(self) -> np.ndarray:
        return np.maximum(self.high - self.low, 0)

    @property
    def variance(self) -> np.ndarray:
        """Exactly 0 for a constant feature, whatever the rounding."""
        return np.where(self.range > 0, self.spread / np.maximum(self.count, 1), 0)


def _of_nothing(width: int) -> np.ndarray:
    return np.repeat([[0], [0], [0], [np.inf], [-np.inf], [0]], width, axis=1)


def _extremes(groups: np.ndarray, lows: np.ndarray, highs: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.full(size, np.inf), np.full(size, -np.inf)
    np.minimum.at(low, groups, lows)
    np.maximum.at(high, groups, highs)
    return low, high


@dataclass(frozen=True, eq=False)
class Counts:
    """A column's distinct values in sorted order, with the rows and the total weight of each. Null comes last."""

    values: pa.Array
    rows: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, values: pa.Array, weights: np.ndarray | None = None, rows: np.ndarray | None = None) -> Counts:
        encoded = pc.dictionary_encode(values, null_encoding="encode")
        codes, order = encoded.indices.to_numpy(), pc.sort_indices(encoded.dictionary).to_numpy()
        counted = np.bincount(codes, rows).astype(np.int64)[order]
        return cls(encoded.dictionary.take(order), counted, np.bincount(codes, weights).astype(np.float64)[order])

    def __len__(self) -> int:
        return len(self.values)

    def merge(self, other: Counts) -> Counts:
        values = pa.concat_arrays([self.values, other.values])
        return Counts.of(values, np.concatenate([self.weights, other.weights]), np.concatenate([self.rows, other.rows]))
