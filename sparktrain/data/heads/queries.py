"""What the heads share whose rows are scored in groups: a ranker's queries, and a recommender's users."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.data.heads.base import ScoreHead
from sparktrain.data.sql_types.collations import keys_of
from sparktrain.data.vocabulary import digests_of
from sparktrain.errors import DataError

_DIGITS = np.array([0, 22, 44], np.uint64)  # A float32 holds 22 bits of a query's hash exactly.


@dataclass(frozen=True, kw_only=True, eq=False)
class QueryHead(ScoreHead):
    """An encoded label is a number in one or more parts that add up to it, and then the query's hash in three.

    Losses and metrics take batches of whole queries, in which each query's rows are neighbours.
    """

    query: str
    collation: str | None = None  # The query column's.

    noun = "query"  # What messages call one.
    weighs_rows = False  # Otherwise a query's rows must have one weight.

    def hashes(self, table: pa.RecordBatch) -> np.ndarray:
        """The hash of each row's query."""
        column = table.column(self.query)
        if column.is_null(nan_is_null=True).true_count:
            raise DataError(
                f"The {self.noun} column {self.query!r} has a null. Give each row a {self.noun}, or filter those out."
            )
        return digests_of(keys_of(column, self.collation))

    def _labels(self, table: pa.RecordBatch, parts: Sequence[np.ndarray]) -> np.ndarray:
        digits = self.hashes(table)[:, None] >> _DIGITS & np.uint64(2**22 - 1)
        return np.column_stack([*parts, digits]).astype(np.float32)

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


def queries_of(labels: np.ndarray) -> np.ndarray:
    """The queries' hashes, from encoded labels."""
    return (labels[:, -len(_DIGITS) :].astype(np.uint64) << _DIGITS).sum(axis=1, dtype=np.uint64)


def numbers_of(labels: np.ndarray) -> np.ndarray:
    """The relevances or the moments, from encoded labels."""
    return labels[:, : -len(_DIGITS)].sum(axis=1, dtype=np.float64)


def starts_of(queries: np.ndarray) -> np.ndarray:
    """Where each run of equal queries begins."""
    return np.flatnonzero(np.r_[True, queries[1:] != queries[:-1]][: len(queries)])


def require_equal_weights(starts: np.ndarray, weights: np.ndarray) -> None:
    if (np.minimum.reduceat(weights, starts) != np.maximum.reduceat(weights, starts)).any():
        raise DataError(
            "sample_weight differs between the rows of one query, but a ranker weighs whole queries. Give them all "
            "the same weight."
        )
