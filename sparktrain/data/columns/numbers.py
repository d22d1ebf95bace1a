"""Columns of single numbers, and what vectors share with them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.data.batch import Span
from sparktrain.data.columns.base import (
    FEWEST_ROWS_OF_AN_ID,
    LARGEST_PLAIN,
    MANY_ROWS,
    PLAIN_NUMBERS,
    Choice,
    Column,
    Field,
    Indicator,
    S,
    V,
)
from sparktrain.data.columns.outliers import Outliers, Placeholder
from sparktrain.data.columns.ports import ROWS, GraphInput, Port
from sparktrain.data.dataset import Matrix
from sparktrain.data.histograms import Histogram, merged, moments_of, summary_of
from sparktrain.data.normalize import Normalizer
from sparktrain.data.statistics import Moments
from sparktrain.errors import DataError
from sparktrain.serialization import storable


@dataclass(frozen=True, kw_only=True, eq=False)
class NumericColumn(Column[V, S]):
    """A column whose field may have numbers."""

    outliers: Outliers | None = None  # Only normalize="auto" treats them.
    seen: Histogram | Moments | None = None  # With them: all training rows so far, to which a warm start adds.
    fill: np.ndarray | None = None  # What each number becomes in place of NaN, if it may be that.
    flags_before_null: int = 0  # Those that it had before a warm start brought the first null.

    def with_outliers(self, outliers: Outliers) -> Column:
        return replace(self, outliers=outliers)

    def allowing(self, far: float) -> Column:
        if self.outliers is None:
            return self
        return replace(self, outliers=replace(self.outliers, far=max(far, self.outliers.far)))

    def _summary(self, matrix: Matrix) -> Histogram | Moments:
        return Moments.of(matrix) if self.outliers is None else summary_of(matrix)

    def _fit_outliers(
        self, summary: Histogram | Moments, searched: int | None, gains_flags: bool
    ) -> tuple[Any, Moments]:
        """Add the summary to what was seen, and fit the treatment to all of it."""
        if self.outliers is None:
            return self, moments_of(summary)
        seen, sets_flags = summary if self.seen is None else merged(self.seen, summary), self.outliers.sets_flags
        outliers, moments = replace(self.outliers, sets_flags=sets_flags and gains_flags).fit(seen, searched)
        return replace(self, outliers=replace(outliers, sets_flags=sets_flags), seen=seen), moments

    def _refit(
        self, summary: Histogram | Moments, rows: int, searched: int | None, gains_flags: bool
    ) -> tuple[Column, Moments]:
        """Null keeps its stand-in, unless there had been nothing else."""
        fitted, moments = self._fit_outliers(summary, searched, gains_flags)
        if (missing := rows - int(moments_of(summary).count[0])) and (self.missing or gains_flags):
            before = self.flags_before_null if self.missing else len(self._flagged)
            fitted = replace(fitted, missing=self.missing + missing, flags_before_null=before)
        had_none = self.seen is not None and not moments_of(self.seen).count[0]
        return replace(fitted, fill=moments.mean) if had_none else fitted, moments

    @property
    def _flagged(self) -> tuple[Placeholder, ...]:
        return () if self.outliers is None else self.outliers.flagged

    @property
    def indicators(self) -> Sequence[Indicator]:
        flags = [Indicator(own.feature, *(own.reach or own.span)) for own in self._flagged]
        return self._with_null(flags, Indicator(0, np.inf, np.inf)) if self.span.numbers else ()

    def _with_null(self, flags: list[Any], null: object) -> list[Any]:
        return [*flags[: self.flags_before_null], *[null] * bool(self.missing), *flags[self.flags_before_null :]]


@dataclass(frozen=True, eq=False)
class ScalarSummary:
    values: Histogram | Moments
    distinct: np.ndarray | None  # A sample of whole numbers, as long as none has repeated.
    rising: bool


_SAMPLED_IDS = 2000
_NAME_OF_AN_ID = re.compile(r"(?i:(^|[\W_])(id|key)$|^index$)|[a-z]I[dD]$")


def _if_distinct(sample: np.ndarray) -> np.ndarray | None:
    return distinct[:_SAMPLED_IDS] if len(distinct := np.unique(sample)) == len(sample) else None


def _never_repeats(summary: ScalarSummary, rows: int) -> bool:
    is_wide = moments_of(summary.values).range[0] >= rows - 1
    return bool(summary.distinct is not None and rows >= FEWEST_ROWS_OF_AN_ID and is_wide)


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class NumberColumn(NumericColumn[pa.Array, ScalarSummary]):
    """A number, decimal or boolean. Null or NaN becomes the training mean and, if training had any, sets a flag."""

    direction: int = 0  # In which a monotone model's outputs follow it.

    kind = "number"
    rows_in_a_batch = MANY_ROWS
    is_scalar: ClassVar[bool] = True
    meaning: ClassVar[str] = "A number"  # Of its input in an ONNX graph.
    example: ClassVar[Any] = 0.0

    @classmethod
    def chosen(cls, choice: Choice) -> NumberColumn | None:
        return cls(column=choice.name) if arrow.is_number(choice.type) else None

    def accepts(self, kind: pa.DataType) -> bool:
        return arrow.is_number(kind)

    def read(self, array: pa.Array) -> pa.Array:
        if pa.types.is_floating(array.type) and (np.abs(arrow.to_float64(array)) > np.finfo(np.float32).max).any():
            raise DataError(
                f"Column {self.column!r} has an infinite value, or one too large for float32. "
                "Replace it with a number or a null, or filter out its row."
            )
        return array

    def summarize(self, values: pa.Array) -> ScalarSummary:
        distinct, rising = None, False
        if pa.types.is_integer(values.type) and not values.null_count:
            sample = values[:_SAMPLED_IDS].to_numpy()
            distinct, rising = _if_distinct(sample), bool((sample[1:] > sample[:-1]).all())
        return ScalarSummary(self._summary(self.field(values).numbers.reshape(len(values), -1)), distinct, rising)

    def merge(self, one: ScalarSummary, other: ScalarSummary) -> ScalarSummary:
        both = None if one.distinct is None or other.distinct is None else np.r_[one.distinct, other.distinct]
        distinct = None if both is None else _if_distinct(both)
        return ScalarSummary(merged(one.values, other.values), distinct, one.rising and other.rising)

    def is_row_id(self, summary: ScalarSummary, rows: int) -> bool:
        """Whether no value repeats, and the column either counts the rows from about zero or has an id's name."""
        seen = moments_of(summary.values)
        if self.direction or self.fill is not None or not _never_repeats(summary, rows):
            return False
        return bool(_NAME_OF_AN_ID.search(self.column) or (0 <= seen.low[0] < rows / 4 and seen.range[0] < 2 * rows))

    def fit(self, summary: ScalarSummary, rows: int, normalizer: Normalizer) -> tuple[Column, Moments]:
        seen = moments_of(summary.values)
        is_id = _never_repeats(summary, rows) and (summary.rising or seen.range[0] < 2 * rows)
        is_id = is_id or self.is_row_id(summary, rows)
        fitted, moments = self._fit_outliers(summary.values, 1, gains_flags=True)
        return replace(fitted, fill=moments.mean, missing=rows - int(seen.count[0]), looks_like_id=bool(is_id)), moments

    def refit(self, summary: ScalarSummary, rows: int, *, gains_flags: bool) -> tuple[Column, Moments]:
        return self._refit(summary.values, rows, 1, gains_flags)

    def field(self, values: pa.Array) -> Field:
        return Field(arrow.to_float64(values))

    def unseen_rows(self, values: pa.Array) -> np.ndarray | None:
        if self.seen is None:
            return None
        numbers, seen = self.field(values).numbers.reshape(len(values), -1)[:, 0], moments_of(self.seen)
        return (numbers < seen.low[0]) | (numbers > seen.high[0])

    def read_one(self, value: Any) -> Field:
        if type(value) in PLAIN_NUMBERS and not abs(value) > LARGEST_PLAIN:
            return Field(float(value))
        return Field(np.nan) if value is None else self.read_as_a_table(value)

    def graph_input(self) -> GraphInput:
        port = Port(self.column, np.zeros(ROWS), f"{self.meaning}. NaN is null.")
        return GraphInput([port], Field, lambda array: [arrow.to_float64(self.checked(array))])

    @property
    def span(self) -> Span:
        return Span(1, [1] * (bool(self.missing) + len(self._flagged)), direction=self.direction)

    def monotone(self, direction: int) -> NumberColumn:
        """Before ``fit``: no value gets a flag, which would let a model treat it apart from its neighbours."""
        return replace(self, direction=direction, outliers=self.outliers and replace(self.outliers, sets_flags=False))

    def names(self) -> list[str]:
        return [*self._number_names(), *(f"{self.column} is {each}" for each in self._flag_names())]

    def _number_names(self) -> list[str]:
        return [self.column]

    def _flag_names(self) -> list[str]:
        return self._with_null([placeholder.words(self._shown) for placeholder in self._flagged], "null")

    def _shown(self, value: float) -> str:
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:,.6g}"

    def treatment(self) -> str:
        assert self.fill is not None
        null = f"a null becomes the mean, {self.fill[0]:.6g}" + (", and is flagged" if self.missing else "")
        kind = ("a number", "a number with which predictions rise", "a number with which predictions fall")
        return "; ".join([kind[self.direction], null, *(self.outliers.words(self._shown) if self.outliers else ())])
