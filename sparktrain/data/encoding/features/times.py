"""Dates and timestamps as features."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data import arrow
from sparktrain.data.encoding.features.base import Feature
from sparktrain.data.encoding.features.clock import is_time, on_the_clock
from sparktrain.data.encoding.features.numbers import NumberFeature, ScalarSummary
from sparktrain.data.normalize import Normalizer
from sparktrain.data.statistics import Moments
from sparktrain.serialization import storable

_WAVE = Moments.of(np.sin((np.arange(360)[:, None] + 0.5) * np.pi / 180))
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def weekdays(days: np.ndarray) -> np.ndarray:
    return (np.floor(days) + 3) % 7  # 1970 began on a Thursday.


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class TimeFeature(NumberFeature):
    """A trend, the season, the time of day and the weekday, all by the clock of the training session's time zone."""

    has_clock: bool = False
    time_zone: str = "UTC"

    kind = "time"

    def accepts(self, kind: pa.DataType) -> bool:
        return is_time(kind) or arrow.is_text(kind)

    def read(self, array: pa.Array) -> pa.Array:
        """Days since 1970 began, as float64."""
        microseconds = on_the_clock(self.column, array, self.time_zone).cast(pa.int64())
        return pc.divide(microseconds.cast(pa.float64(), safe=False), 86_400e6)

    def _measures(self, values: pa.Array) -> np.ndarray:
        return self.measures_of(arrow.to_float64(values))

    def measures_of(self, days: np.ndarray) -> np.ndarray:
        turns = [days / 365.2425, days % 1] if self.has_clock else [days / 365.2425]
        waves = [wave(2 * np.pi * turn) for turn in turns for wave in (np.sin, np.cos)]
        return np.stack([days, *waves], axis=1)

    def fit(self, summary: ScalarSummary, rows: int, normalizer: Normalizer) -> tuple[Feature, Moments]:
        """The waves are scaled as if training had seen whole turns. A few days of one would be blown up."""
        fitted, seen = super().fit(summary, rows, normalizer)
        return fitted, Moments.side_by_side([seen[:1], *[_WAVE] * (len(seen) - 1)])

    def _all_flags(self, values: np.ndarray) -> list[np.ndarray]:
        return [*(weekdays(values) == np.arange(7)[:, None]), *super()._all_flags(values)]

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
