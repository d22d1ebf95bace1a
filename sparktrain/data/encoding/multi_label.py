"""Several label columns, each of which says yes or no."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.errors import DataError
from sparktrain.serialization import storable


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class MultiLabels:
    """Its classes are the columns' names, and a row may have any number of them."""

    columns: Sequence[str]

    task = "classification"

    @property
    def values(self) -> list[str]:
        return list(self.columns)

    @property
    def prediction_type(self) -> pa.DataType:
        return pa.list_(pa.int64())

    def read(self, table: pa.RecordBatch) -> np.ndarray:
        flags = []
        for name in self.columns:
            array = table.column(name)
            flags.append(arrow.to_float64(array) if arrow.is_number(array.type) else np.full(len(array), np.nan))
            for row in np.flatnonzero((flags[-1] != 0) & (flags[-1] != 1))[:1]:
                raise DataError(
                    f"Label column {name!r} has {array[row].as_py()!r:.80}, but each of a classifier's several label "
                    "columns must be 0 or 1, or boolean. Convert it, or use a regressor for several amounts."
                )
        return np.stack(flags, axis=1).astype(np.float32)

    def summarize(self, values: np.ndarray, weights: np.ndarray | None = None) -> None:
        return None

    def merge(self, one: None, other: None) -> None:
        return None

    def fit(self, summary: None) -> MultiLabels:
        return self

    def encode(self, values: np.ndarray) -> np.ndarray:
        return values

    def decode(self, outputs: np.ndarray) -> pa.Array:
        return arrow.to_lists((outputs > 0).astype(np.int64))
