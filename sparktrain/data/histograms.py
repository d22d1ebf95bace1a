"""Where each feature's values lie. It merges in any order, and so does not depend on batches or partitions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sparktrain.data.dataset import Matrix
from sparktrain.data.statistics import Moments
from sparktrain.serialization import storable

WIDEST_HISTOGRAM = 255  # Wider vectors are pixels or embeddings, not assembled columns, and would cost too much.
_BINS = 2**11


@storable
@dataclass(frozen=True, eq=False)
class Histogram:
    """The exact moments of the values in each bin that has any. A bin is a quarter of a power of two."""

    width: int
    keys: np.ndarray  # The feature's number times ``_BINS``, plus the bin's. They rise with the values.
    bins: Moments

    @classmethod
    def of(cls, matrix: Matrix) -> Histogram:
        """NaN is left out."""
        matrix = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
        width, values = matrix.shape[1], np.ascontiguousarray(matrix, np.float64).ravel()
        with np.errstate(over="ignore", invalid="ignore"):
            bits = np.add(matrix, 0, dtype=np.float32).view(np.uint32) >> 21  # The sign, exponent and two more bits.
            cells, used = bits.astype(np.intp), np.arange(_BINS)
            if width > 1:  # All the bins of each feature would cost more than its values.
                used, places = np.flatnonzero(np.bincount(cells.ravel())), np.zeros(_BINS, np.intp)
                places[used] = np.arange(len(used))
                cells = places.take(cells) + np.arange(width) * len(used)
            bins = Moments.of_groups(cells.ravel(), values, width * len(used))
        keys = (np.c_[:width] * _BINS + np.where(used < _BINS // 2, used + _BINS // 2, _BINS - 1 - used)).ravel()
        kept = np.flatnonzero((bins.count > 0) & ~np.isnan(bins.spread))  # NaN has bins of its own.
        kept = kept[np.argsort(keys[kept])]
        return cls(width, keys[kept], bins[kept])

    def __len__(self) -> int:
        return self.width

    def merge(self, other: Histogram) -> Histogram:
        keys, groups = np.unique(np.concatenate([self.keys, other.keys]), return_inverse=True)
        return Histogram(self.width, keys, Moments.side_by_side([self.bins, other.bins]).pooled(groups, len(keys)))

    def bins_of(self, feature: int) -> Moments:
        """In rising order."""
        return self.bins[slice(*np.searchsorted(self.keys, [feature * _BINS, (feature + 1) * _BINS]))]

    @property
    def moments(self) -> Moments:
        return self.bins.pooled(self.keys // _BINS, self.width)


def summary_of(matrix: Matrix) -> Histogram | Moments:
    return Histogram.of(matrix) if matrix.shape[1] <= WIDEST_HISTOGRAM else Moments.of(matrix)


def merged(one: Histogram | Moments, other: Histogram | Moments) -> Histogram | Moments:
    if isinstance(one, Histogram) and isinstance(other, Histogram):
        return one.merge(other)
    return moments_of(one).merge(moments_of(other))


def moments_of(summary: Histogram | Moments) -> Moments:
    return summary.moments if isinstance(summary, Histogram) else summary


def typical_values(summary: Histogram | Moments, rows: int) -> np.ndarray:
    """That many rows of values that were seen, each feature's in rising order and about as often as its like."""
    if not isinstance(summary, Histogram):
        return np.repeat([summary.low, summary.high], rows // 2, axis=0)
    levels, features = (np.arange(rows) + 0.5) / rows, map(summary.bins_of, range(len(summary)))
    return np.column_stack(
        [own.low[np.searchsorted(np.cumsum(own.count) / own.count.sum(), levels)] for own in features]
    )
