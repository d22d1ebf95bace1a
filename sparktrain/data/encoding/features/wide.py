"""Columns for a parameter server. Nothing here takes memory in proportion to a column's width."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from scipy import sparse

from sparktrain.data.compact import Array, positions, take
from sparktrain.data.dataset import Matrix
from sparktrain.data.encoding.features.base import Feature
from sparktrain.data.encoding.features.hashing import HashedFeature
from sparktrain.data.encoding.features.numbers import VectorFeature
from sparktrain.data.histograms import Histogram
from sparktrain.data.limits import MAX_KEYS
from sparktrain.data.normalize import Normalizer
from sparktrain.data.statistics import Moments
from sparktrain.errors import DataError
from sparktrain.serialization import storable

WIDEST_WITH_STATISTICS = 2**16
_LARGEST_VALUE = 16
_SPARSE_ROWS = 1024


@dataclass(frozen=True, eq=False)
class _Peaks:
    """The keys that have a value above ``_LARGEST_VALUE``, each with its largest magnitude."""

    width: int
    entries: int
    squares: float  # Of the values, each taken as at most 1.
    keys: np.ndarray
    peaks: np.ndarray

    @classmethod
    def of(cls, width: int, entries: int, squares: float, keys: np.ndarray, magnitudes: np.ndarray) -> _Peaks:
        keys, places = np.unique(keys, return_inverse=True)
        peaks = np.zeros(len(keys), np.float32)
        np.maximum.at(peaks, places, magnitudes)
        return cls(width, entries, squares, keys, peaks)

    def __len__(self) -> int:
        return self.width

    def merge(self, other: _Peaks) -> _Peaks:
        keys, peaks = np.concatenate([self.keys, other.keys]), np.concatenate([self.peaks, other.peaks])
        return self.of(self.width, self.entries + other.entries, self.squares + other.squares, keys, peaks)


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class WideVectorFeature(VectorFeature):
    """Features with large values are scaled down, and the others share one ``unit``. A narrow column is as usual."""

    scaled_keys: np.ndarray | None = None
    unit: float = 1.0

    most_width = MAX_KEYS
    rows_in_a_batch = _SPARSE_ROWS

    def summarize(self, values: Matrix) -> Any:
        if values.shape[1] <= WIDEST_WITH_STATISTICS:
            return super().summarize(values)
        rows = sparse.csr_array(values)
        sizes = np.abs(rows.data)
        large, squares = np.flatnonzero(sizes > _LARGEST_VALUE), np.square(np.minimum(sizes, 1)).sum(dtype=np.float64)
        return _Peaks.of(rows.shape[1], rows.nnz, float(squares), rows.indices[large], sizes[large])

    def fit(
        self, summary: Histogram | Moments | _Peaks, rows: int, normalizer: Normalizer
    ) -> tuple[Feature, Moments | None]:
        if not isinstance(summary, _Peaks):
            return VectorFeature(**{each.name: getattr(self, each.name) for each in fields(VectorFeature)}).fit(
                summary, rows, normalizer
            )
        if normalizer.name not in ("auto", "none"):
            raise DataError(
                f"Column {self.column!r} is {summary.width:,} wide, but normalize={normalizer.name!r} keeps statistics "
                f'for each feature, up to {WIDEST_WITH_STATISTICS:,}. Use normalize="auto" or "none".'
            )
        density = summary.entries / rows / summary.width
        fitted = replace(self, size=summary.width, density=density, is_sparse=True, outliers=None)
        if normalizer.name == "auto" and summary.squares:
            fitted = replace(fitted, unit=float(f"{math.sqrt(summary.squares / summary.entries):.2g}"))
        if normalizer.name == "none" or not len(summary.keys):
            return fitted, None
        return replace(fitted, scaled_keys=summary.keys, divisors=summary.peaks / np.float32(_LARGEST_VALUE)), None

    def entries(self, values: Matrix) -> Matrix:
        rows = sparse.csr_array(self._padded(values))
        rows.data = self.scaled(rows.indices, rows.data)
        return rows

    def scaled(self, keys: Array, values: Array) -> Array:
        if self.scaled_keys is None or self.divisors is None:
            return values if self.unit == 1 else values / self.unit
        places = positions(self.scaled_keys, keys)
        return values / np.where(places >= 0, take(self.divisors, places), self.unit)

    def treatment(self) -> str:
        scaled = "" if self.scaled_keys is None else f", of which {len(self.scaled_keys):,} are scaled down"
        return f"a sparse vector of {self.width:,} numbers{scaled}"


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class WideHashedFeature(HashedFeature):
    """Every bucket is a feature, so a warm start learns tokens that the first fit never saw."""

    most_width = MAX_KEYS
    rows_in_a_batch = _SPARSE_ROWS

    def _used(self, values: sparse.csr_array) -> np.ndarray:
        return np.zeros(0, np.int32)

    def entries(self, values: list[sparse.csr_array]) -> sparse.csr_array:
        return self.chosen(values)

    @property
    def width(self) -> int:
        return self.buckets + 1

    def names(self) -> list[str]:
        return [*(f"{self.column}#{bucket}" for bucket in range(self.buckets)), f"{self.column} is null"]

    def treatment(self) -> str:
        return f"{self._counted} hashed into {self.buckets:,} buckets"
