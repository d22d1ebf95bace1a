"""An input's encoding, for all of its columns at once. A loop over columns would cost a single row too much."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sparktrain.data.compact import Array, Compact, Entries, Layout, positions
from sparktrain.data.encoding.features.base import Feature
from sparktrain.data.encoding.features.categories import CategoryFeature
from sparktrain.data.encoding.features.hashing import HashedFeature
from sparktrain.data.encoding.features.numbers import NumberFeature, VectorFeature
from sparktrain.data.encoding.features.outliers import Outliers
from sparktrain.data.encoding.features.times import TimeFeature, weekdays
from sparktrain.data.encoding.features.wide import WideHashedFeature
from sparktrain.data.encoding.inputs import Input


class Encoding:
    """Whoever reads the raw values gives them in five groups, each in the order of its list of features.

    Attributes:
        scalars, times: Read as one float64 matrix each, with NaN for null. Times are days by the training clock.
        vectors: Dense ones, read as a float32 matrix each.
        categories: Read as one matrix of codes.
        wide: Read as ``Entries``.
    """

    def __init__(self, encoded: Input) -> None:
        features, self._normalizer = encoded.features, encoded.normalizer
        self.times = [each for each in features if isinstance(each, TimeFeature)]
        self.scalars = [each for each in features if isinstance(each, NumberFeature) and each not in self.times]
        self.vectors = [each for each in features if isinstance(each, VectorFeature) and not each.is_sparse]
        self.categories = [each for each in features if isinstance(each, CategoryFeature)]
        numeric: list[NumberFeature | VectorFeature] = [*self.scalars, *self.times, *self.vectors]
        narrow = {*numeric, *self.categories}
        self.wide = [each for each in features if each not in narrow]

        starts = dict(zip(features, np.cumsum([0, *(each.width for each in features)]).tolist(), strict=False))
        places = _joined([starts[each] + np.arange(each.number_count) for each in numeric], np.int64)
        self._order = None if (np.diff(places) > 0).all() else np.argsort(places)
        self._outliers = Outliers.side_by_side([(each.outliers, each.number_count) for each in numeric])
        self._fill = _joined([getattr(each, "fill", np.full(each.number_count, np.nan)) for each in numeric], float)
        self._varies = None
        if encoded.constant is not None and len(encoded.constant):
            self._varies = ~np.isin(np.arange(len(places)), encoded.constant)

        flags = list(_flags(numeric, starts, len(places)))
        flag_places, self._sources = (np.array([each[at] for each in flags], np.int64) for at in (0, 1))
        self._low, self._high = (np.array([each[at] for each in flags], np.float64) for at in (2, 3))
        self.layout = Layout(
            numbers=np.sort(places),
            flags=flag_places,
            codes=np.array([starts[each] for each in self.categories], np.int64),
            wide=[range(starts[each], starts[each] + each.width) for each in self.wide],
            width=encoded.width,
        )

    def __call__(
        self, scalars: Array, times: Array, vectors: Sequence[Array], codes: Array, wide: Sequence[Entries]
    ) -> Compact:
        """A matrix for a group that has no features is ``None``."""
        parts = [scalars] if self.scalars else []
        parts += [each.measures_of(times[:, at]) for at, each in enumerate(self.times)]
        if not (parts := [*parts, *vectors]):
            return Compact(None, None, codes, wide)
        raw = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        numbers, flags, is_null = self._outliers.treated(raw), None, np.isnan(raw)
        if self.scalars or self.times:
            numbers = np.where(is_null, self._fill, numbers)
        numbers = self._normalizer.normalize(numbers if self._order is None else numbers.take(self._order, axis=1))
        if self._varies is not None:
            numbers = np.where(self._varies, numbers, 0)
        if len(self._sources):
            tested = np.where(is_null, np.inf, raw)
            tested = np.concatenate([tested, weekdays(times)], axis=1) if self.times else tested
            tested = tested.take(self._sources, axis=1)
            flags = ((tested >= self._low) & (tested <= self._high)).astype(np.float32)
        return Compact(numbers.astype(np.float32), flags, codes, wide)


def hashed_entries(feature: HashedFeature, buckets: Array) -> Entries:
    """Padding, and a bucket that training never used, get no weight."""
    assert feature.used is not None
    keys = buckets if isinstance(feature, WideHashedFeature) else positions(feature.used, buckets)
    return Entries(np.maximum(keys, 0), (keys >= 0).astype(np.float32))


def _flags(
    numeric: Sequence[NumberFeature | VectorFeature], starts: dict[Feature, int], numbers: int
) -> list[tuple[int, int, float, float]]:
    """Each flag's place, the value that it tests and the range that sets it. The weekdays follow the numbers."""
    flags, first, weekday = [], 0, numbers
    for feature in numeric:
        tests: list[tuple[int, float, float]] = []
        if isinstance(feature, TimeFeature):
            tests, weekday = [(weekday, day, day) for day in range(7)], weekday + 1
        tests += [(first, np.inf, np.inf)] * bool(feature.missing)
        tests += [(first + each.feature, *each.span) for each in (feature.outliers.flagged if feature.outliers else ())]
        flags += [(starts[feature] + feature.number_count + at, *test) for at, test in enumerate(tests)]
        first += feature.number_count
    return flags


def _joined(arrays: Sequence[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *arrays])
