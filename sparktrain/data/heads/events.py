"""What stands in the label's place when a row says that a user did something, and perhaps when."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.data.columns.clock import is_time
from sparktrain.data.columns.ports import plain
from sparktrain.data.heads.queries import QueryHead, numbers_of
from sparktrain.data.statistics import Moments
from sparktrain.errors import DataError
from sparktrain.serialization import storable

_HALF_LIFE, _LATEST = 0.14, 2.0  # In standard deviations of the times. In a year of even traffic, the first is 15 days.


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Events(QueryHead):
    """The query is the user, and a label's number is the event's moment, which is 0 without an ``order``."""

    columns: Sequence[str] = ()
    order: str | None = None
    is_dated: bool = False  # The order is a time, and so also compares the events of different users.
    moments: Moments | None = None

    task, noun, weighs_rows = "recommending", "user", True

    def require_order(self, kind: pa.DataType) -> None:
        if not (is_time(kind) or arrow.is_number(kind)):
            raise DataError(f"The order column {self.order!r} is {kind}. Cast it to a date, a timestamp or a number.")

    def moments_of(self, order: pa.Array) -> np.ndarray:
        """A number for each value of the order column."""
        self.require_order(order.type)
        moments = plain(order).astype(np.float64)
        if order.null_count or not (np.abs(moments) < np.finfo(np.float32).max).all():
            raise DataError(
                f"The order column {self.order!r} has a null or an infinite value. Every event needs its place: fill "
                "those in, or filter them out."
            )
        return moments

    def read(self, table: pa.RecordBatch) -> np.ndarray:
        """Three float32 values hold a moment exactly."""
        rest = np.zeros(len(table)) if self.order is None else self.moments_of(table.column(self.order))
        parts = []
        for _ in range(1 if self.order is None else 3):
            parts.append(rest.astype(np.float32))
            rest = rest - parts[-1]
        return self._labels(table, parts)

    def summarize(self, values: np.ndarray, weights: np.ndarray | None = None) -> Moments:
        return Moments.of(numbers_of(values)[:, None])

    def merge(self, one: Moments, other: Moments) -> Moments:
        return one.merge(other)

    def fit(self, summary: Moments) -> Events:
        return replace(self, moments=summary)

    refit = fit

    def recency(self, labels: np.ndarray) -> np.ndarray:
        """How much each event counts for what is popular lately. A few dates far in the future count as today's."""
        assert self.moments is not None
        if not (self.is_dated and (spread := float(np.sqrt(self.moments.variance[0])))):
            return np.ones(len(labels))
        now = min(self.moments.high[0], self.moments.mean[0] + _LATEST * spread)
        return np.exp2(np.minimum(numbers_of(labels) - now, 0) / (_HALF_LIFE * spread))
