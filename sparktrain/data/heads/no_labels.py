"""What stands in the label's place when a row only says that its ids belong together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparktrain.data.heads.base import ScoreHead
from sparktrain.serialization import storable


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class NoLabels(ScoreHead):
    """Every row's label is 1."""

    columns: Sequence[str] = ()

    task = "ranking"

    def read(self, table: pa.RecordBatch) -> np.ndarray:
        return np.ones((len(table), 1), np.int8)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32)
