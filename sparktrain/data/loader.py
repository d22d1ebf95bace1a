"""Cuts a worker's rows into minibatches."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from sparktrain.data.batch import Batch
from sparktrain.data.dataset import DataSet, Position, Rows
from sparktrain.data.indexing import ranges
from sparktrain.data.shards.order import ShuffledOrder
from sparktrain.data.shards.queries import QUERIES, ROWS
from sparktrain.data.shards.shard import Shard
from sparktrain.randomness import generator

ALWAYS_SHUFFLE = 2**32 - 1
_VALUES_IN_A_FETCH = 2**19  # Several minibatches are gathered at once, which saves Python's time and the GIL.
_VALUES_IN_A_STREAMED_FETCH = 2**21  # Each fetch reads all the runs of the windows that it reaches into.
_BYTES_AHEAD = 32 * 2**20
_MOST_ROWS_OF_A_QUERY = 1024


def rows_in_a_pass(rows: int, train_ratio: float) -> int:
    """Return how many of the training rows one epoch uses."""
    return rows - math.floor(round((1 - train_ratio) * rows, 6))


class MinibatchReader(ABC):
    """Reads the minibatches of any epoch and step. It keeps no read position, so a retried task gets the same rows.

    Only the split "train" is shuffled. With ``steps``, it is cut into that many minibatches of nearly equal size, and
    ``batch_size`` applies only to the other splits.
    """

    _values_in_a_fetch = _VALUES_IN_A_FETCH

    def __init__(
        self,
        *,
        batch_size: int = 100,
        shuffle_limit: int = ALWAYS_SHUFFLE,
        train_ratio: float = 1.0,
        seed: int = 0,
        steps: int | None = None,
        worker: int = 0,
    ) -> None:
        self.batch_size, self.shuffle_limit, self.train_ratio, self.seed = batch_size, shuffle_limit, train_ratio, seed
        self._steps, self._worker = steps, worker
        self._order: tuple[int, ShuffledOrder] | None = None  # The latest shuffle, with its number.

    @abstractmethod
    def _length(self, split: str) -> int:
        """Return how many rows the split holds."""

    @abstractmethod
    def fetch(self, split: str, indices: np.ndarray) -> Rows:
        """Return a copy of those rows of the split."""

    def rows(self, split: str) -> int:
        """Return how many rows one epoch reads from the split."""
        return rows_in_a_pass(self._length(split), self.train_ratio) if split == "train" else self._length(split)

    def steps(self, split: str) -> int:
        """Return how many minibatches one epoch reads from the split."""
        return self._steps if split == "train" and self._steps else -(-self.rows(split) // self.batch_size)

    def minibatches(
        self, split: str, epoch: int = 0, start: int = 0, stop: int | None = None, *, empty: bool = False
    ) -> Iterator[Rows]:
        """Yield the minibatches from step ``start`` up to ``stop``. One with no rows is left out, unless ``empty``."""
        stop = self.steps(split) if stop is None else min(stop, self.steps(split))
        rows, steps_in_a_fetch = self.rows(split), 1
        while start < stop:
            steps = range(start, min(start + steps_in_a_fetch, stop) + 1)
            if split == "train" and self._steps:
                edges = [step * rows // self._steps for step in steps]
            else:
                edges = [min(step * self.batch_size, rows) for step in steps]
            start = steps[-1]
            if edges[0] == edges[-1] and not empty:
                continue
            self._prefetch(split, epoch, edges[0], edges[-1])
            indices = self._indices(split, epoch, edges[0], edges[-1])
            fetched = self.fetch(split, indices)
            for step, (first, end) in zip(steps, pairwise(edges), strict=False):
                if first < end or empty:
                    cut = slice(None) if len(edges) == 2 else slice(first - edges[0], end - edges[0])
                    minibatch = fetched if len(edges) == 2 else fetched[cut]
                    minibatch.position, minibatch.indices = Position(epoch, split, step), indices[cut]
                    yield minibatch
            # Several steps' rows are fetched at once, unless they are sparse or named. Slicing a sparse matrix costs
            # as much as fetching it, and named tensors are padded for each minibatch.
            if isinstance(fetched, DataSet) and isinstance(fetched.features, np.ndarray | Batch):
                size = fetched.features.size
                steps_in_a_fetch = max(1, (len(steps) - 1) * self._values_in_a_fetch // max(size, 4096))

    def _prefetch(self, split: str, epoch: int, start: int, stop: int) -> None:  # noqa: B027
        """Called before the rows at those positions of the epoch are fetched."""

    def _indices(self, split: str, epoch: int, start: int, stop: int) -> np.ndarray:
        """Return the indices of the rows at those positions of the epoch."""
        order = self._order_of(split, epoch)
        return order.between(start, stop) if order else np.arange(start, stop)

    def _order_of(self, split: str, epoch: int) -> ShuffledOrder | None:
        shuffle = min(epoch + 1, self.shuffle_limit)
        if split != "train" or not shuffle:
            return None
        if self._order is None or self._order[0] != shuffle:
            order = ShuffledOrder(self._length(split), seed=self.seed, shuffle=shuffle, worker=self._worker)
            self._order = shuffle, order
        return self._order[1]


class ShardLoader(MinibatchReader):
    """Reads a worker's shards. If one streams from disk, the operating system is asked to prefetch the next rows."""

    def __init__(self, shards: Mapping[str, Rows | Shard], **options: Any) -> None:
        super().__init__(**options)
        self._shards = shards
        if getattr(shards.get("train"), "streamed_bytes", 0):
            self._values_in_a_fetch = _VALUES_IN_A_STREAMED_FETCH
        self._prefetched = (0, 0)  # The epoch, and the position up to which its rows were asked for.

    def _length(self, split: str) -> int:
        return len(self._shards.get(split, ()))

    def fetch(self, split: str, indices: np.ndarray) -> Rows:
        return self._shards[split][indices]

    def _prefetch(self, split: str, epoch: int, start: int, stop: int) -> None:
        shard = self._shards[split]
        if split != "train" or not isinstance(shard, Shard) or not shard.streamed_bytes:
            return
        rows_ahead = max(_BYTES_AHEAD * len(shard) // shard.streamed_bytes, 1)
        first = max(start, self._prefetched[1]) if self._prefetched[0] == epoch else start
        if first < min(stop + rows_ahead, self.rows(split)):
            end, order = min(stop + 2 * rows_ahead, self.rows(split)), self._order_of(split, epoch)
            shard.prefetch(*(order.runs(first, end) if order else (np.array([first]), np.array([end - first]))))
            self._prefetched = epoch, end


class QueryLoader(MinibatchReader):
    """Reads shards that have queries. It shuffles and cuts whole ones, as another loader does with rows."""

    _values_in_a_fetch = 0

    def __init__(self, shards: Mapping[str, Shard], **options: Any) -> None:
        super().__init__(**options)
        self._shards = shards
        self.batch_size = max(
            self.batch_size * self._length("validation") // max(len(shards.get("validation", ())), 1), 1
        )

    def _length(self, split: str) -> int:
        return self._shards[split].index(QUERIES).rows if len(self._shards.get(split, ())) else 0

    def fetch(self, split: str, indices: np.ndarray) -> Rows:
        return self._shards[split][indices]

    def _indices(self, split: str, epoch: int, start: int, stop: int) -> np.ndarray:
        shard = self._shards[split]
        queries = shard.index(QUERIES).take(super()._indices(split, epoch, start, stop))
        is_huge = (queries[:, 1] > _MOST_ROWS_OF_A_QUERY) & (split == "train")
        places = [ranges(*queries[~is_huge, :2].T)]
        for first, length, better in queries[is_huge].tolist():
            random = generator(self.seed, "query", epoch=epoch, round=first, worker=self._worker)
            places.append(first + _sample_of_query(length, better, random))
        return shard.index(ROWS).take(np.concatenate(places))


def _sample_of_query(length: int, better: int, random: np.random.Generator) -> np.ndarray:
    """The ``better`` rows, which come first and may be very few, get at least half of the room."""
    taken = min(better, max(_MOST_ROWS_OF_A_QUERY // 2, _MOST_ROWS_OF_A_QUERY - (length - better)))
    others = better + random.choice(length - better, _MOST_ROWS_OF_A_QUERY - taken, replace=False)
    return np.concatenate([random.choice(better, taken, replace=False), others])
