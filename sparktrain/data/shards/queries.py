"""A shard's index of queries, by which minibatches take each query's rows together."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparktrain.data.dataset import DataSet
from sparktrain.data.heads.base import Head
from sparktrain.data.heads.queries import numbers_of, queries_of, require_equal_weights, starts_of

ROWS, QUERIES = "rows of queries", "queries"


class QueryIndexer:
    """Takes the blocks that a ``ShardWriter`` takes."""

    def __init__(self, head: Head) -> None:
        self._compares_weights = not getattr(head, "weighs_rows", True)
        self._blocks: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        self.hashes = np.zeros(0, np.uint64)  # Of the distinct queries, once there is an index.

    def add(self, key: tuple[int, ...], block: Any) -> None:
        assert isinstance(block, DataSet)
        weights = block.weights if self._compares_weights and block.weights is not None else np.ones(len(block), bool)
        self._blocks[key] = queries_of(block.labels), numbers_of(block.labels), weights

    def index(self) -> dict[str, np.ndarray]:
        """``ROWS`` lists the shard's rows by query, the most relevant or the latest first.

        For each query, ``QUERIES`` has its first place there, its length, and how many of its rows beat its last.
        """
        if not self._blocks:
            return {}
        hashes, grades, weights = map(np.concatenate, zip(*map(self._blocks.get, sorted(self._blocks)), strict=True))
        rows = np.lexsort((-grades, hashes))
        starts, grades = starts_of(hashes[rows]), grades[rows]
        require_equal_weights(starts, weights[rows])
        self.hashes, lengths = hashes[rows[starts]], np.diff(starts, append=len(rows))
        better = np.add.reduceat(grades > np.repeat(grades[starts + lengths - 1], lengths), starts, dtype=np.int64)
        return {ROWS: rows, QUERIES: np.column_stack([starts, lengths, better])}
