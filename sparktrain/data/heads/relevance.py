"""A label that says how relevant a row is to its query."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.data.heads.base import Scored, require_labels
from sparktrain.data.heads.losses.base import LEAST_EXPONENT, Loss
from sparktrain.data.heads.queries import QueryHead, queries_of, require_equal_weights, starts_of
from sparktrain.errors import DataError
from sparktrain.metrics.listwise import Lists, ListTotals
from sparktrain.serialization import storable

_HIGHEST = 31


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Relevance(QueryHead):
    columns: Sequence[str]

    task = "listwise ranking"

    @staticmethod
    def require_type(name: str, kind: pa.DataType) -> None:
        if not arrow.is_number(kind):
            raise DataError(f"Label column {name!r} is {kind}, but a relevance is a number from 0 up. Convert it.")

    def read(self, table: pa.RecordBatch) -> np.ndarray:
        name = self.columns[0]
        self.require_type(name, table.column(name).type)
        require_labels(name, table.column(name))
        grades = arrow.to_float64(table.column(name))
        if (is_bad := (grades < 0) | (grades > _HIGHEST)).any():
            raise DataError(
                f"Label column {name!r} has the value {grades[is_bad][0]:g}, but a relevance lies from 0 to "
                f"{_HIGHEST}, as its gain is 2 ** relevance - 1. Turn the values into grades, with 0 for the worst."
            )
        return self._labels(table, [grades])

    @property
    def loss(self) -> Loss:
        return _listwise

    def totals(self, scored: Scored) -> ListTotals:
        lists = _lists(scored.labels)
        require_equal_weights(lists.starts, scored.weights)
        losses = _divergences(lists, scored.outputs[:, 0])[0]
        return ListTotals.of(lists, scored.outputs[:, 0], lists.sums(losses), scored.weights[lists.starts])

    def for_own_metrics(self, scored: Scored) -> tuple[np.ndarray, np.ndarray, None]:
        return scored.labels[:, 0].astype(np.float64), self.predict(scored.outputs), None


def _lists(labels: np.ndarray) -> Lists:
    return Lists(starts_of(queries_of(labels)), np.exp2(labels[:, 0].astype(np.float64)) - 1)


def _divergences(lists: Lists, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's term of the divergence of the scores' softmax from the gains' shares, and the derivatives."""
    shifted = scores - lists.for_rows(np.maximum.reduceat(scores, lists.starts))
    odds = np.exp(np.maximum(shifted, LEAST_EXPONENT))
    totals, counts = lists.for_rows(lists.sums(odds)), lists.for_rows(lists.can_be_ranked)
    shares = lists.gains / np.where(counts, lists.for_rows(lists.sums(lists.gains)), np.inf)
    return shares * (np.log(np.maximum(shares, 1e-300) * totals) - shifted), odds / totals * counts - shares


def _listwise(outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the rows' losses is the mean divergence of those queries whose rows differ in relevance."""
    lists = _lists(labels)
    losses, derivatives = _divergences(lists, outputs[:, 0])
    scale = len(labels) / max(lists.can_be_ranked.sum(), 1)
    return losses * scale, (derivatives * scale).astype(outputs.dtype)[:, None]
