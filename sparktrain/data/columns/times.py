"""Columns of dates and timestamps."""

from __future__ import annotations

import re
from bisect import bisect_right
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data import arrow
from sparktrain.data.batch import Span
from sparktrain.data.columns.base import Choice, Column, Field
from sparktrain.data.columns.clock import is_time, on_the_clock, zone_offsets
from sparktrain.data.columns.numbers import NumberColumn, ScalarSummary
from sparktrain.data.columns.ports import ROWS, GraphInput, Port, clock_seconds, unix_seconds
from sparktrain.data.histograms import moments_of
from sparktrain.data.normalize import Normalizer
from sparktrain.data.statistics import Moments
from sparktrain.data.symbolic import Array
from sparktrain.serialization import storable

_PLAIN_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d:\d\d)?", re.ASCII)
_EPOCH, _SECOND, _DAY = datetime(1970, 1, 1), timedelta(seconds=1), 86_400
_YEAR = 365.2425
_WAVE = Moments.of(np.sin((np.arange(360)[:, None] + 0.5) * np.pi / 180))
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class TimeColumn(NumberColumn):
    """A trend, the season, the time of day and the weekday, all by the clock of the training session's time zone."""

    has_clock: bool = False
    time_zone: str = "UTC"

    kind = "time"
    is_scalar = False

    @classmethod
    def chosen(cls, choice: Choice) -> TimeColumn | None:
        if not is_time(choice.type):
            return None
        return cls(column=choice.name, has_clock=pa.types.is_timestamp(choice.type), time_zone=choice.time_zone)

    @property
    def example(self) -> str:
        return "2000-01-01T12:00:00" if self.has_clock else "2000-01-01"

    def accepts(self, kind: pa.DataType) -> bool:
        return is_time(kind) or arrow.is_text(kind)

    def read(self, array: pa.Array) -> pa.Array:
        """Days since 1970 began, as float64."""
        microseconds = on_the_clock(self.column, array, self.time_zone).cast(pa.int64())
        return pc.divide(microseconds.cast(pa.float64(), safe=False), 86_400e6)

    def field(self, values: pa.Array) -> Field:
        return self._of_days(arrow.to_float64(values))

    def _of_days(self, days: Array) -> Field:
        turns = [days / _YEAR, days % 1] if self.has_clock else [days / _YEAR]
        waves = [wave(2 * np.pi * turn) for turn in turns for wave in (np.sin, np.cos)]
        weekdays = np.where(np.isnan(days), -1, (np.floor(days) + 3) % 7)  # 1970 began on a Thursday.
        return Field(np.stack([days, *waves], axis=1), weekdays.astype(np.int64))

    def read_one(self, value: Any) -> Field:
        time = datetime.fromisoformat(value) if type(value) is str and _PLAIN_TIME.fullmatch(value) else value
        if type(time) is date:
            seconds = float(time.toordinal() - _EPOCH.toordinal()) * _DAY
        elif not (isinstance(time, datetime) and 1900 < time.year < 2100):  # pandas' NaT is one, with a year of NaN.
            if value is not None:
                return self.read_as_a_table(value)
            seconds = np.nan
        elif time.tzinfo is None:
            seconds = (time - _EPOCH) / _SECOND
        else:
            seconds = (time - _EPOCH.replace(tzinfo=timezone.utc)) / _SECOND
            changes, offsets = zone_offsets(self.column, self.time_zone)
            seconds += offsets[bisect_right(changes, seconds)]
        field = self._of_days(np.array([seconds / _DAY]))
        return Field(field.numbers, field.code.item())

    def graph_input(self) -> GraphInput:
        def feed(array: pa.Array) -> list[np.ndarray]:
            days = arrow.to_float64(self.checked(array))
            is_given = self.has_clock and array.null_count < len(array)
            return [unix_seconds(self.column, array, self.time_zone) if is_given else days * _DAY]

        def read(seconds: Array) -> Field:
            return self._of_days(
                (clock_seconds(self.column, seconds, self.time_zone) if self.has_clock else seconds) / _DAY
            )

        meaning = "Unix seconds" if self.has_clock else "Unix seconds at the date's midnight in UTC"
        return GraphInput([Port(self.column, np.zeros(ROWS), f"{meaning}. NaN is null.")], read, feed)

    @property
    def span(self) -> Span:
        years = None if self.seen is None else round(float(moments_of(self.seen).range[0]) / _YEAR, 3)
        return Span(len(self._number_names()), [len(_WEEKDAYS), *super().span.codes], years=years)

    def fit(self, summary: ScalarSummary, rows: int, normalizer: Normalizer) -> tuple[Column, Moments]:
        return _with_whole_turns(*super().fit(summary, rows, normalizer))

    def refit(self, summary: ScalarSummary, rows: int, *, gains_flags: bool) -> tuple[Column, Moments]:
        return _with_whole_turns(*super().refit(summary, rows, gains_flags=gains_flags))

    def _number_names(self) -> list[str]:
        parts = ["days", "year sine", "year cosine", *(["day sine", "day cosine"] if self.has_clock else [])]
        return [f"{self.column} {part}" for part in parts]

    def _flag_names(self) -> list[str]:
        return [*_WEEKDAYS, *super()._flag_names()]

    def _shown(self, value: float) -> str:
        return str(np.datetime64(int(np.floor(value)), "D"))

    def treatment(self) -> str:
        clock = f", the time of day in {self.time_zone}" if self.has_clock else ""
        parts = [f"a trend, the season{clock} and the weekday", "a null becomes the mean"]
        return "; ".join([*parts, *(self.outliers.words(self._shown) if self.outliers else ())])


def _with_whole_turns(fitted: Column, seen: Moments) -> tuple[Column, Moments]:
    """The waves are scaled as if training had seen whole turns. A few days of one would be blown up."""
    return fitted, Moments.side_by_side([seen[:1], *[_WAVE] * (len(seen) - 1)])
