"""Encoded rows, as models and hooks see them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Matrix: TypeAlias = Any  # A NumPy array or a SciPy CSR array, with one row for each example.


@dataclass(eq=False)
class DataSet:
    """A minibatch, or any other set of encoded rows.

    Attributes:
        features: float32, one row for each example. A NumPy array, or a SciPy CSR array when the rows are sparse.
        labels: For classification, each row's index into the classes. For regression, float32 of (rows, targets).
        weights: Each row's weight, divided by the training table's mean weight; ``None`` when all rows weigh the same.
    """

    features: Matrix
    labels: np.ndarray
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return self.features.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> DataSet:
        return DataSet(self.features[rows], self.labels[rows], None if self.weights is None else self.weights[rows])
