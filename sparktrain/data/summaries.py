"""Statistics of columns that merge across batches and workers."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.dataset import Matrix
from sparktrain.plain import storable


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
        low, high = matrix.min(axis=0).astype(np.float64), matrix.max(axis=0).astype(np.float64)
        if np.isnan(low).any():
            return cls.side_by_side([cls._of_present(column[~np.isnan(column)]) for column in matrix.T])
        centred = matrix.astype(np.float64)
        mean = centred.mean(axis=0)
        centred -= mean
        count = np.full(len(mean), float(len(matrix)))
        nonzero = (matrix != 0).sum(axis=0, dtype=np.int32).astype(np.float64)
        return cls(count, mean, np.einsum("ij,ij->j", centred, centred), low, high, nonzero)

    @classmethod
    def _of_present(cls, values: np.ndarray) -> Moments:
        if len(values):
            return cls.of(values[:, None])
        return cls(*np.array([[0], [0], [0], [np.inf], [-np.inf], [0]]))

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
    def side_by_side(cls, parts: list[Moments]) -> Moments:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.mean)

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
