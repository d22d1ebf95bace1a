"""Dates and timestamps as features."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from sparktrain.data import vectors
from sparktrain.data.features import Feature, NumberFeature, one_hot
from sparktrain.data.normalize import Normalizer
from sparktrain.data.summaries import Moments
from sparktrain.errors import DataError
from sparktrain.plain import storable

_WAVE = Moments.of(np.sin((np.arange(360)[:, None] + 0.5) * np.pi / 180))
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def is_time(kind: pa.DataType) -> bool:
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class TimeFeature(NumberFeature):
    """A trend, the season, the time of day and the weekday, all by the clock of the training session's time zone."""

    has_clock: bool = False
    time_zone: str = "UTC"

    kind = "time"

    def accepts(self, kind: pa.DataType) -> bool:
        return is_time(kind)

    def read(self, array: pa.Array) -> pa.Array:
        """Days since 1970 began, as float64."""
        if pa.types.is_timestamp(array.type) and array.type.tz is not None:
            try:
                array = pc.local_timestamp(array.cast(pa.timestamp(array.type.unit, self.time_zone)))
            except pa.ArrowInvalid as error:
                raise DataError(
                    f"Column {self.column!r} cannot be read in the time zone {self.time_zone!r} ({error}). "
                    "Set spark.sql.session.timeZone to a name such as 'Europe/Paris' or an offset such as '+02:00'."
                ) from None
        microseconds = array.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return pc.divide(microseconds.cast(pa.float64(), safe=False), 86_400e6)

    def _measures(self, values: pa.Array) -> np.ndarray:
        days = vectors.to_float64(values)
        turns = [days / 365.2425, days % 1] if self.has_clock else [days / 365.2425]
        waves = [wave(2 * np.pi * turn) for turn in turns for wave in (np.sin, np.cos)]
        return np.stack([days, *waves], axis=1)

    def fit(self, summary: Any, rows: int, normalizer: Normalizer) -> tuple[Feature, Moments]:
        """The waves are scaled as if training had seen whole turns. A few days of one would be blown up."""
        fitted, seen = super().fit(summary, rows, normalizer)
        days = Moments(*(values[:1] for values in vars(seen).values()))
        return fitted, Moments.side_by_side([days, *[_WAVE] * (len(seen) - 1)])

    def entries(self, values: pa.Array) -> sparse.coo_array:
        days = vectors.to_float64(values)
        weekdays = np.where(np.isnan(days), 7 if self.missing else -1, (np.floor(days) + 3) % 7)  # 1970: a Thursday.
        return one_hot(weekdays.astype(np.int32), 8 if self.missing else 7)

    def names(self) -> list[str]:
        parts = ["days", "year sine", "year cosine", *(["day sine", "day cosine"] if self.has_clock else [])]
        parts += [f"is {weekday}" for weekday in (*_WEEKDAYS, *(["null"] if self.missing else []))]
        return [f"{self.column} {part}" for part in parts]

    def treatment(self) -> str:
        clock = f", the time of day in {self.time_zone}" if self.has_clock else ""
        return f"a trend, the season{clock} and the weekday; a null becomes the mean"
