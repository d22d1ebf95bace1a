"""A label that is an array in each row, for the user's module."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from sparktrain.data.columns.tensors import Sequences, Shapes, TensorColumn
from sparktrain.data.heads.base import Head, Scored, Thresholds
from sparktrain.data.heads.losses import classification
from sparktrain.data.symbolic import Array
from sparktrain.metrics.classification import MOST_RANKED_CLASSES, ClassificationTotals
from sparktrain.metrics.regression import RegressionTotals
from sparktrain.metrics.tokens import TokenTotals
from sparktrain.serialization import storable

MOST_PROBABILITIES = 2**15  # In a row. ``transform`` holds those of ten thousand rows at once.


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class TensorLabels(Head):
    """An array for each row, as it is: class indices, flags or real values. Unequal lengths are padded and masked."""

    tensor: TensorColumn
    task: str
    width: int = 0  # How many scores the module gives each element.

    @property
    def columns(self) -> list[str]:  # type: ignore[override]
        return [self.tensor.column]

    @property
    def is_ragged(self) -> bool:  # type: ignore[override]
        return self.tensor.is_ragged

    @property
    def places(self) -> int:
        return self.tensor.width

    @property
    def outputs(self) -> int:
        return 0

    @property
    def prediction_type(self) -> pa.DataType:
        kind = pa.float64() if self.task == "regression" else pa.int64()
        for _ in range(self.tensor.depth):
            kind = pa.list_(kind)
        return kind

    @property
    def has_probabilities(self) -> bool:  # type: ignore[override]
        return self.task == "classification" and 0 < self.width * self.places <= MOST_PROBABILITIES

    @property
    def probability_type(self) -> pa.DataType:
        kind = pa.list_(pa.float64())
        for _ in range(self.tensor.depth):
            kind = pa.list_(kind)
        return kind

    def read(self, table: pa.RecordBatch) -> np.ndarray | Sequences:
        array = table.column(self.tensor.column)
        self.tensor.require_type(array.type)
        return self.tensor.read(array)

    def summarize(self, values: np.ndarray | Sequences, weights: np.ndarray | None = None) -> Shapes:
        return self.tensor.summarize(values)

    def merge(self, one: Shapes, other: Shapes) -> Shapes:
        return self.tensor.merge(one, other)

    def fit(self, summary: Shapes) -> TensorLabels:
        return replace(self, tensor=self.tensor.fit(summary, 0)[0])

    def encode(self, values: np.ndarray | Sequences) -> np.ndarray | Sequences:
        return self.tensor.tensor(values)

    def _by_element(self, outputs: Array) -> Array:
        """Give the outputs the labels' axes and a last one, which has the classes or just one value."""
        if not self.is_ragged:
            return outputs.reshape(-1, *self.tensor.shape, np.prod(outputs.shape[1:]) // self.tensor.width)
        return outputs[..., None] if outputs.ndim == self.tensor.depth + 1 else outputs

    def predict(self, outputs: Array, exposures: Array = None, thresholds: Thresholds = None) -> Array:
        outputs = self._by_element(outputs)
        return outputs[..., 0].astype(np.float64) if self.task == "regression" else classification.best_class(outputs)

    def probabilities(self, outputs: Array) -> Array:
        logits = self._by_element(outputs).astype(np.float64)
        if logits.shape[-1] == 1:
            return classification.sigmoid(logits * np.array([-1.0, 1.0]))
        return np.exp(classification.log_softmax(logits))

    def totals(self, scored: Scored) -> RegressionTotals | ClassificationTotals | TokenTotals:
        """Each element that is not masked counts as a row."""
        labels, mask = scored.labels, scored.mask
        weights = np.broadcast_to(scored.weights.reshape(-1, *[1] * (labels.ndim - 1)), labels.shape)
        outputs = scored.outputs.reshape(*labels.shape, -1)
        outputs, labels, weights = (part if mask is None else part[mask] for part in (outputs, labels, weights))
        outputs, labels, weights = outputs.reshape(labels.size, -1), labels.ravel(), weights.ravel()
        if self.task == "regression":
            return RegressionTotals.of(outputs.astype(np.float64), labels[:, None].astype(np.float64), weights)
        kept = labels != scored.ignored
        outputs, labels, weights = outputs[kept], np.rint(labels[kept]).astype(np.int64), weights[kept]
        if outputs.shape[1] > MOST_RANKED_CLASSES:
            return TokenTotals.of(outputs, labels, weights)
        return ClassificationTotals.of(classification.probabilities(outputs), labels, weights)


# For outputs of which nothing is known, such as those of a module that has several.
UNKNOWN_HEAD = TensorLabels(tensor=TensorColumn(column="label", dtype="float32", depth=0), task="regression")
