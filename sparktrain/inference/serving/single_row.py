"""Scoring one row that comes as a dict. Arrow's and SciPy's calls would take many times as long as the network."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta, timezone
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparktrain.data import arrow
from sparktrain.data.compact import Entries
from sparktrain.data.encoding import local_tables
from sparktrain.data.encoding.features.base import Feature
from sparktrain.data.encoding.features.categories import CategoryFeature
from sparktrain.data.encoding.features.clock import zone_offsets
from sparktrain.data.encoding.features.hashing import HashedFeature
from sparktrain.data.encoding.features.ids import IdFeature
from sparktrain.data.encoding.features.numbers import VectorFeature
from sparktrain.data.encoding.features.times import TimeFeature
from sparktrain.data.encoding.labels import ClassLabels, Targets
from sparktrain.inference.predictor import Predictor
from sparktrain.inference.serving import scores
from sparktrain.inference.serving.encoding import Encoding, hashed_entries

_NUMBERS = {float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_}
_LARGEST = 2.0**62  # A float32 and an int64 both hold it.
_MOST_IDS_IN_A_DICT = 2**18  # Larger vocabularies are searched as they are.
_PLAIN_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d:\d\d)?", re.ASCII)
_EPOCH, _SECOND = datetime(1970, 1, 1), timedelta(seconds=1)
_ONE = np.ones((1, 1), np.float32)


class _NotPlainError(Exception):
    """The dict is not one row of acceptable values."""


class RowScorer:
    """It keeps nothing from one row to the next, so threads may share it.

    Plain Python values are read here, and any other by its feature. All errors are left to the general way.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._labels = predictor, predictor.encoder.labels[0]
        self._encode = encoding = Encoding(predictor.encoder.inputs[0])
        self._forward = predictor.network().serving_function(encoding.layout)
        self._codes = [(each.column, _coder(each)) for each in encoding.categories]
        self._entries = [(each.column, _entry_reader(each)) for each in encoding.wide]
        labels = self._labels
        self._classes = arrow.from_lists(labels.classes) if isinstance(labels, ClassLabels) else None

    def scores(self, row: Mapping[str, Any], kind: str) -> np.ndarray | None:
        """The row's prediction or probabilities; or ``None``, if it must go the general way."""
        encoding, labels, exposures = self._encode, self._labels, None
        try:
            scalars = [_number(each, row[each.column]) for each in encoding.scalars]
            times = [_days(each, row[each.column]) for each in encoding.times]
            vectors = [_vector(each, row[each.column]) for each in encoding.vectors]
            codes = [code(row[name]) for name, code in self._codes]
            wide = [read(row[name]) for name, read in self._entries]
            if isinstance(labels, Targets) and labels.exposure is not None:
                exposures = _exposure(row[labels.exposure])
        except (KeyError, ValueError, TypeError, _NotPlainError):
            return None
        matrices = [np.array([each]) if each else None for each in (scalars, times, codes)]
        outputs = self._forward(encoding(matrices[0], matrices[1], vectors, matrices[2], wide))
        if kind == "probability":
            return scores.probability(labels, outputs)
        return scores.prediction(labels, outputs, self._predictor.thresholds, exposures, self._classes)


def _read(feature: Feature, value: object) -> Any:
    """What the feature makes of a column with that one value."""
    if local_tables.depth_of(value) > feature.rank:
        raise _NotPlainError
    return feature.checked(local_tables.to_arrow(feature.column, [value]))


def _number(feature: Feature, value: Any) -> float:
    if type(value) in _NUMBERS and not abs(value) > _LARGEST:
        return float(value)
    return np.nan if value is None else arrow.to_float64(_read(feature, value))[0]


def _exposure(value: Any) -> np.ndarray:
    if not (type(value) in _NUMBERS and 0 < value < _LARGEST):
        raise _NotPlainError
    return np.array([[value]], np.float64)


def _days(feature: TimeFeature, value: Any) -> float:
    time = datetime.fromisoformat(value) if type(value) is str and _PLAIN_TIME.fullmatch(value) else value
    if type(time) is date:
        return float(time.toordinal() - _EPOCH.toordinal())
    if not (isinstance(time, datetime) and 1900 < time.year < 2100):  # pandas' NaT is one, with a year of NaN.
        return _number(feature, value) if value is None else arrow.to_float64(_read(feature, value))[0]
    if time.tzinfo is None:
        return (time - _EPOCH) / _SECOND / 86_400
    seconds = (time - _EPOCH.replace(tzinfo=timezone.utc)) / _SECOND
    changes, offsets = zone_offsets(feature.column, feature.time_zone)
    return (seconds + offsets[bisect_right(changes, seconds)]) / 86_400


def _plain_vector(feature: VectorFeature, value: Any) -> np.ndarray | None:
    values = np.asarray(value.toArray() if hasattr(value, "toArray") else value)
    is_plain = (
        values.ndim and values.size == feature.length and values.dtype.kind in "fiu" and np.abs(values).max() < _LARGEST
    )
    return values.astype(np.float32).reshape(1, -1) if is_plain else None


def _vector(feature: VectorFeature, value: Any) -> np.ndarray:
    if (values := _plain_vector(feature, value)) is None:
        raise _NotPlainError
    return values


def _finder(known: pa.Array, first: int, otherwise: Callable[[Any], int]) -> Callable[[Any], int]:
    """Text and whole numbers are found in a dict. Their codes count from ``first``, and the one before is unseen."""
    kinds = (str,) if arrow.is_text(known.type) else (int, np.int64) if pa.types.is_integer(known.type) else ()
    if not kinds or len(known) > _MOST_IDS_IN_A_DICT:
        return otherwise
    codes, null = {value: code for code, value in enumerate(known.to_pylist(), first)}, otherwise(None)

    def find(value: Any) -> int:
        if type(value) in kinds and (type(value) is str or abs(value) < _LARGEST):
            return codes.get(value, first - 1)
        return null if value is None or (type(value) is float and value != value) else otherwise(value)

    return find


def _coder(feature: CategoryFeature) -> Callable[[Any], int]:
    return _finder(feature.categories, 0, lambda value: int(feature.codes(_read(feature, value))[0]))


def _entry_reader(feature: Feature) -> Callable[[Any], Entries]:
    def general(value: object) -> Entries:
        row = sparse.coo_array(feature.entries(_read(feature, value)))
        return Entries(row.col[None].astype(np.int64), row.data[None].astype(np.float32))

    if isinstance(feature, IdFeature) and not feature.is_bag:
        assert feature.vocabulary is not None
        find = _finder(feature.vocabulary.ids, 1, lambda value: int(feature.rows_of(_read(feature, value))[0]))
        return lambda value: Entries(np.array([[find(value)]]), _ONE)
    if isinstance(feature, HashedFeature):
        return lambda value: general(value) if (found := feature.buckets_of(value)) is None else _hashed(feature, found)
    return (lambda value: _sparse_vector(feature, value)) if isinstance(feature, VectorFeature) else general


def _hashed(feature: HashedFeature, buckets: list[int]) -> Entries:
    return hashed_entries(feature, np.array([buckets], np.int64))


def _sparse_vector(feature: VectorFeature, value: Any) -> Entries:
    if hasattr(value, "indices") and hasattr(value, "toArray"):  # Spark's, which has checked its indices.
        if value.size > feature.length or not np.abs(value.values).max(initial=0) < _LARGEST:
            raise _NotPlainError
        keys, values = value.indices.astype(np.int64), value.values.astype(np.float32)
    else:
        values = _vector(feature, value)[0]
        values = values[keys := values.nonzero()[0]]
    return Entries(keys[None], feature.scaled(keys, values)[None])
