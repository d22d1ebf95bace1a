"""``Head``: one output of a network, with the kind of label that it learns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.data.heads.losses.base import Loss
from sparktrain.data.symbolic import Array
from sparktrain.errors import DataError

Thresholds = Sequence[float] | None


class Scored(NamedTuple):
    """Some labelled rows, with what the network gave for them."""

    outputs: np.ndarray
    labels: Any  # Encoded.
    weights: np.ndarray
    thresholds: Thresholds = None
    mask: np.ndarray | None = None  # False for the padding of an array of labels.
    ignored: int = -100  # The class index that marks an element of such an array as having none.


class Head(ABC):
    """It is read, summarized and fitted as a column is. The fitted one turns outputs into losses and predictions.

    ``predict``, ``probabilities`` and ``mean_of_members`` run on the symbols of an ONNX graph too.

    Attributes:
        classes: What the indices that ``predict`` gives stand for, if it gives indices.
        exposure: A further column that predictions need.
        query: A further column whose rows of equal values are scored together, and so must stay together.
        order: A further column that puts the rows of a query in order.
    """

    columns: Sequence[str]
    task: str
    classes: pa.Array | None = None
    exposure: str | None = None
    query: str | None = None
    order: str | None = None
    has_probabilities = False
    has_log_link = False
    is_ragged = False

    @property
    def metric(self) -> str | None:
        """The name of its mean loss among the metrics, unless they have its like already."""
        return None

    @property
    def places(self) -> int:
        """How many labels the longest row has, if a row has an array of them."""
        return 0

    @property
    def values(self) -> list[Hashable] | None:
        """What each of ``probabilities`` is the probability of."""
        return None

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many values the network gives for a row. It is 0 if the user's module decides that."""

    @property
    @abstractmethod
    def prediction_type(self) -> pa.DataType: ...

    @property
    def probability_type(self) -> pa.DataType:
        return pa.list_(pa.float64())

    @abstractmethod
    def read(self, table: pa.RecordBatch) -> Any:
        """Check the labels, and give them a compact form."""

    def summarize(self, values: Any, weights: np.ndarray | None = None) -> Any:
        return None

    def merge(self, one: Any, other: Any) -> Any:
        return None

    def fit(self, summary: Any) -> Head:
        return self

    def refit(self, summary: Any) -> Head:
        """The fitted head, for a warm start on the summarized rows."""
        return self

    def reach(self, summary: Any) -> float:
        """How many standard deviations from the others the furthest label lies."""
        return 0.0

    def encode(self, values: Any) -> Any:
        """The labels as a loss takes them."""
        return values

    def exposures(self, table: pa.RecordBatch) -> np.ndarray | None:
        return None

    @property
    def loss(self) -> Loss:
        raise TypeError(f"A built-in model cannot learn the labels {list(self.columns)}.")

    def require_predictions(self) -> None:  # noqa: B027
        """Refuse to predict, if the model gives a row nothing."""

    def typical(self, losses: np.ndarray) -> float:
        """The level of some rows' losses, by which a network judges how noisy its labels are."""
        return float(losses.mean())

    @abstractmethod
    def predict(self, outputs: Array, exposures: Array = None, thresholds: Thresholds = None) -> Array: ...

    def probabilities(self, outputs: Array) -> Array:
        raise NotImplementedError

    def decode(self, predictions: np.ndarray) -> pa.Array:
        """Convert what ``predict`` gave to a column of ``prediction_type``."""
        if self.classes is not None:
            return self.classes.take(predictions)
        return pa.array(predictions) if predictions.ndim == 1 else arrow.to_lists(predictions)

    def mean_of_members(self, outputs: Array) -> Array:
        """The outputs that stand for the mean prediction of an ensemble, whose members are on the first axis."""
        return outputs.mean(axis=0)

    def on_own_scale(self, outputs: np.ndarray) -> np.ndarray:
        """The outputs in the units in which ``explain`` shares them out."""
        return outputs.astype(np.float64)

    def totals(self, scored: Scored) -> Any:
        """What its metrics are computed from: something with ``merge`` and ``metrics``, or ``None``."""
        return None

    def sums(self, scored: Scored, loss: float) -> dict[str, Any]:
        """The weighted sums for those of its metrics that are means over the rows."""
        return {self.metric: loss} if self.metric else {}

    def for_own_metrics(self, scored: Scored) -> tuple[np.ndarray, np.ndarray, Any]:
        """The labels, predictions and any probabilities, as the user's own metrics get them."""
        raise NotImplementedError


class ScoreHead(Head):
    """A head whose prediction is the network's one output as it is."""

    @property
    def outputs(self) -> int:
        return 1

    @property
    def prediction_type(self) -> pa.DataType:
        return pa.float64()

    def predict(self, outputs: Array, exposures: Array = None, thresholds: Thresholds = None) -> Array:
        return outputs[:, 0].astype(np.float64)


def require_labels(name: str, array: pa.Array) -> None:
    problem = "a null" if array.null_count else None
    if problem is None and pa.types.is_floating(array.type) and not np.isfinite(values := array.to_numpy()).all():
        problem = "a NaN" if np.isnan(values).any() else "an infinite value"
    if problem:
        raise DataError(f"Label column {name!r} has {problem}. Every row needs a label: filter out those without one.")
