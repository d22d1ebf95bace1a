"""A label that says how relevant a row is to its query."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.data.heads.base import Head, Scored, Thresholds, require_labels
from sparktrain.data.heads.losses.base import LEAST_EXPONENT, Loss
from sparktrain.data.sql_types.collations import keys_of
from sparktrain.data.symbolic import Array
from sparktrain.data.vocabulary import digests_of
from sparktrain.errors import DataError
from sparktrain.metrics.listwise import Lists, ListTotals
from sparktrain.serialization import storable

_HIGHEST = 31
_DIGITS = np.array([0, 22, 44], np.uint64)  # A float32 holds 22 bits of a query's hash exactly.


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Relevance(Head):
    """An encoded label is the relevance, and then the query's hash in three parts.

    Its loss and its metrics take batches of whole queries, in which each query's rows are neighbours.
    """

    columns: Sequence[str]
    query: str
    collation: str | None = None  # The query column's.

    task = "listwise ranking"

    @property
    def outputs(self) -> int:
        return 1

    @property
    def prediction_type(self) -> pa.DataType:
        return pa.float64()

    @staticmethod
    def require_type(name: str, kind: pa.DataType) -> None:
        if not arrow.is_number(kind):
            raise DataError(f"Label column {name!r} is {kind}, but a relevance is a number from 0 up. Convert it.")

    def hashes(self, table: pa.RecordBatch) -> np.ndarray:
        """The hash of each row's query."""
        column = table.column(self.query)
        if column.is_null(nan_is_null=True).true_count:
            raise DataError(f"The query column {self.query!r} has a null. Give each row a query, or filter those out.")
        return digests_of(keys_of(column, self.collation))

    def by_query(self, batches: Sequence[pa.RecordBatch]) -> list[pa.RecordBatch]:
        """The same rows, with those of each query as neighbours."""
        if not batches:
            return []
        order = np.argsort(np.concatenate(list(map(self.hashes, batches))), kind="stable")
        return pa.Table.from_batches(batches).take(order).to_batches()

    def whole_queries(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Cut batches in which a query's rows are neighbours anew, so that each query is in one of them."""
        waiting: list[pa.RecordBatch] = []
        for batch in batches:
            hashes = self.hashes(batch)
            last = int(starts_of(hashes)[-1])
            if last or (waiting and self.hashes(waiting[-1][:1])[0] != hashes[0]):
                yield arrow.joined([*waiting, batch[:last]])
                waiting = []
            waiting.append(batch[last:])
        yield from [arrow.joined(waiting)] if waiting else ()

    def read(self, table: pa.RecordBatch) -> np.ndarray:
        name, hashes = self.columns[0], self.hashes(table)
        self.require_type(name, table.column(name).type)
        require_labels(name, table.column(name))
        grades = arrow.to_float64(table.column(name))
        if (is_bad := (grades < 0) | (grades > _HIGHEST)).any():
            raise DataError(
                f"Label column {name!r} has the value {grades[is_bad][0]:g}, but a relevance lies from 0 to "
                f"{_HIGHEST}, as its gain is 2 ** relevance - 1. Turn the values into grades, with 0 for the worst."
            )
        return np.column_stack([grades, hashes[:, None] >> _DIGITS & np.uint64(2**22 - 1)]).astype(np.float32)

    @property
    def loss(self) -> Loss:
        return _listwise

    def predict(self, outputs: Array, exposures: Array = None, thresholds: Thresholds = None) -> Array:
        return outputs[:, 0].astype(np.float64)

    def totals(self, scored: Scored) -> ListTotals:
        lists = _lists(scored.labels)
        require_equal_weights(lists.starts, scored.weights)
        losses = _divergences(lists, scored.outputs[:, 0])[0]
        return ListTotals.of(lists, scored.outputs[:, 0], lists.sums(losses), scored.weights[lists.starts])

    def for_own_metrics(self, scored: Scored) -> tuple[np.ndarray, np.ndarray, None]:
        return scored.labels[:, 0].astype(np.float64), self.predict(scored.outputs), None


def queries_of(labels: np.ndarray) -> np.ndarray:
    """The queries' hashes, from encoded labels."""
    return (labels[:, 1:].astype(np.uint64) << _DIGITS).sum(axis=1, dtype=np.uint64)


def starts_of(queries: np.ndarray) -> np.ndarray:
    """Where each run of equal queries begins."""
    return np.flatnonzero(np.r_[True, queries[1:] != queries[:-1]][: len(queries)])


def require_equal_weights(starts: np.ndarray, weights: np.ndarray) -> None:
    if (np.minimum.reduceat(weights, starts) != np.maximum.reduceat(weights, starts)).any():
        raise DataError(
            "sample_weight differs between the rows of one query, but a ranker weighs whole queries. Give them all "
            "the same weight."
        )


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
