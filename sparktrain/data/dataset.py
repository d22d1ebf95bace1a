"""Encoded rows, as models and hooks see them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Matrix: TypeAlias = Any  # A NumPy array or a SciPy CSR array, with one row for each example.


class Position(NamedTuple):
    """Names a minibatch, which is the same whenever and to whomever it is served."""

    epoch: int
    split: str
    step: int


@dataclass(eq=False, kw_only=True)
class _Served:
    """A loader sets these on what it serves: the position, and the rows' indices in their split."""

    position: Position | None = None
    indices: np.ndarray | None = None


@dataclass(eq=False)
class DataSet(_Served):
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


@dataclass(eq=False)
class MultiDataSet(_Served):
    """Rows with several named inputs and outputs, each an array that keeps its own type and shape.

    Arrays of unequal length are padded with zeros to the longest in the minibatch. Their mask, of the shape
    (rows, length), is true where there is a value. A label's mask may also be just (rows,). The loss skips what it
    masks out.
    """

    features: dict[str, Matrix]
    labels: dict[str, np.ndarray] = field(default_factory=dict)
    weights: np.ndarray | None = None
    features_masks: dict[str, np.ndarray] = field(default_factory=dict)
    labels_masks: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return next(iter(self.features.values())).shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> MultiDataSet:
        taken = from_arrays({key: array[rows] for key, array in to_arrays(self).items()})
        assert isinstance(taken, MultiDataSet)
        return taken


Rows: TypeAlias = DataSet | MultiDataSet
Key: TypeAlias = tuple[str, str | None]  # The attribute, and the name within it.


def to_arrays(rows: Rows) -> dict[Key, Matrix]:
    arrays: dict[Key, Matrix] = {}
    for attribute in ("features", "labels", "weights", "features_masks", "labels_masks"):
        value = getattr(rows, attribute, None)
        if isinstance(value, dict):
            arrays |= {(attribute, name): array for name, array in value.items()}
        elif value is not None:
            arrays[attribute, None] = value
    return arrays


def from_arrays(arrays: dict[Key, Matrix]) -> Rows:
    attributes: dict[str, Any] = {}
    for (attribute, name), array in arrays.items():
        attributes[attribute] = array if name is None else {**attributes.get(attribute, {}), name: array}
    return (MultiDataSet if isinstance(attributes["features"], dict) else DataSet)(**attributes)
