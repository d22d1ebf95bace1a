"""The loader: which rows make up each minibatch, and who has been served which."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from sparktrain import checks
from sparktrain.data.dataset import DataSet, Position, Rows
from sparktrain.data.shards.order import ShuffledOrder
from sparktrain.data.shards.shard import Shard
from sparktrain.errors import TrainingError
from sparktrain.randomness import MAX_SEED

SPLITS = ("test", "validation", "train")
ALWAYS_SHUFFLE = 2**32 - 1
_SERVING_ORDER = ("train", "validation", "test")  # Validation follows training, so that it judges this epoch's model.
_VALUES_IN_A_FETCH = 2**19  # Several minibatches are gathered at once, which saves Python's time and the GIL.
_BYTES_AHEAD = 32 * 2**20


def rows_in_a_pass(rows: int, train_ratio: float) -> int:
    return rows - math.floor(round((1 - train_ratio) * rows, 6))


class Loader(ABC):
    """Cuts the splits "train", "validation" and "test" into minibatches. None spans two splits, and none is padded.

    ``minibatches`` reads from any position and changes nothing, which is how Spark's workers use it. ``serve`` hands
    minibatches out in turn, keeps the epoch flags, and serves those of a lost consumer again.

    A subclass gives ``class_lengths`` and ``fetch``.

    Args:
        batch_size: Rows in a minibatch.
        shuffle_limit: How many epochs shuffle the training rows anew; later ones keep the last order.
        train_ratio: An epoch serves this fraction of the shuffled training rows.
        max_retries: How often one minibatch may be served again.
        steps: Cut the training rows into this many minibatches of nearly equal size, in place of ``batch_size``.
        worker: Gives each of several loaders with one seed an order of its own.

    Attributes:
        failed_minibatches: The positions that wait to be served again.
        total_failed: How many consumers were lost with minibatches pending.
        samples_served: Rows served from all splits; a retry does not count again.
        last_minibatch: The latest minibatch completes its split, with nothing failed or pending.
        train_ended, test_ended: This epoch's read position has reached the end of that split.
        epoch_ended: The latest minibatch completes validation, or else training, or else the test split.
    """

    def __init__(
        self,
        *,
        batch_size: int = 100,
        shuffle_limit: int = ALWAYS_SHUFFLE,
        train_ratio: float = 1.0,
        max_retries: int = 3,
        seed: int = 0,
        steps: int | None = None,
        worker: int = 0,
    ) -> None:
        self.batch_size: int = checks.whole_number("batch_size", batch_size)
        self.shuffle_limit: int = checks.whole_number("shuffle_limit", shuffle_limit, least=0)
        self.train_ratio = checks.number("train_ratio", train_ratio, "(0, 1]")
        self.max_retries: int = checks.whole_number("max_retries", max_retries, least=0)
        self.seed: int = checks.whole_number("seed", seed, least=0, most=MAX_SEED)
        self._steps = steps if steps is None else checks.whole_number("steps", steps)
        self._worker = worker
        self._order: tuple[int, ShuffledOrder] | None = None
        self._issued = 0  # New minibatches served, over all epochs.
        self._pending: dict[Hashable, list[Position]] = {}
        self._retries: dict[Position, int] = {}
        self._latest: Position | None = None
        self.failed_minibatches: list[Position] = []
        self.total_failed = self.samples_served = 0

    @property
    @abstractmethod
    def class_lengths(self) -> tuple[int, int, int]:
        """The rows in the test, validation and training splits."""

    @abstractmethod
    def fetch(self, split: str, indices: np.ndarray) -> Rows:
        """A copy of those rows of the split."""

    def rows(self, split: str) -> int:
        """The rows that one epoch serves from the split."""
        rows = self.class_lengths[SPLITS.index(checks.one_of("split", split, SPLITS))]
        return rows_in_a_pass(rows, self.train_ratio) if split == "train" else rows

    def steps(self, split: str) -> int:
        return self._steps if split == "train" and self._steps else -(-self.rows(split) // self.batch_size)

    def minibatches(
        self, split: str, epoch: int = 0, start: int = 0, stop: int | None = None, *, empty: bool = False
    ) -> Iterator[Rows]:
        """The minibatches of those steps. One that has no rows is left out, unless ``empty``."""
        stop = self.steps(split) if stop is None else min(stop, self.steps(split))
        rows, together = self.rows(split), 1
        while start < stop:
            steps = range(start, min(start + together, stop) + 1)
            if split == "train" and self._steps:
                edges = [step * rows // self._steps for step in steps]
            else:
                edges = [min(step * self.batch_size, rows) for step in steps]
            start = steps[-1]
            if edges[0] == edges[-1] and not empty:
                continue
            self._will_read(split, epoch, edges[0], edges[-1])
            indices = self._indices(split, epoch, edges[0], edges[-1])
            fetched = self.fetch(split, indices)
            for step, (first, end) in zip(steps, pairwise(edges), strict=False):
                if first < end or empty:
                    cut = slice(first - edges[0], end - edges[0])
                    part = fetched if len(edges) == 2 else fetched[cut]
                    part.position, part.indices = Position(epoch, split, step), indices[cut]
                    yield part
            # Slicing sparse rows costs as much as fetching them, and named tensors are padded for each minibatch.
            if isinstance(fetched, DataSet) and isinstance(fetched.features, np.ndarray):
                together = max(1, (len(steps) - 1) * _VALUES_IN_A_FETCH // max(fetched.features.size, 4096))

    def _will_read(self, split: str, epoch: int, start: int, stop: int) -> None:  # noqa: B027
        """Called before the rows at those places in the epoch's order are fetched."""

    def _indices(self, split: str, epoch: int, start: int, stop: int) -> np.ndarray:
        shuffle = min(epoch + 1, self.shuffle_limit)
        if split != "train" or not shuffle:
            return np.arange(start, stop)
        if self._order is None or self._order[0] != shuffle:
            rows = self.class_lengths[-1]
            self._order = shuffle, ShuffledOrder(rows, seed=self.seed, shuffle=shuffle, worker=self._worker)
        return self._order[1].between(start, stop)

    def serve(self, consumer: Hashable | None = None) -> Any:
        """The next minibatch, failed ones first. One served to a named consumer is pending until it is acknowledged."""
        minibatch = None
        while minibatch is None:
            is_retry = bool(self.failed_minibatches)
            position = self.failed_minibatches.pop(0) if is_retry else self._position(self._issued)
            minibatch = next(self.minibatches(position.split, position.epoch, position.step, position.step + 1), None)
            self._issued += not is_retry
        self.samples_served += 0 if is_retry else len(minibatch)
        self._latest = position
        if consumer is None:
            self._retries.pop(position, None)
        else:
            self._pending.setdefault(consumer, []).append(position)
        return minibatch

    def __iter__(self) -> Iterator[Any]:
        """Serve the rest of the current pass over all splits."""
        epoch = self._position(self._issued).epoch
        while self.failed_minibatches or self._position(self._issued).epoch == epoch:
            yield self.serve()

    def acknowledge(self, consumer: Hashable) -> None:
        """Record that the consumer has finished all that it was served."""
        for position in self._pending.pop(consumer, []):
            self._retries.pop(position, None)

    def drop(self, consumer: Hashable) -> None:
        """Record that the consumer is lost, so that its pending minibatches are served again."""
        lost = self._pending.pop(consumer, [])
        self.total_failed += bool(lost)
        self.failed_minibatches += lost
        self._retries |= {position: self._retries.get(position, 0) + 1 for position in lost}
        if stubborn := [position for position in lost if self._retries[position] > self.max_retries]:
            raise TrainingError(
                f"The minibatch at {stubborn[0]} was lost {self._retries[stubborn[0]]} times, which is more than "
                f"max_retries={self.max_retries} allows. Find what in its rows stops the consumers, or raise the limit."
            )

    def snapshot(self) -> dict[str, Any]:
        """The read position, in JSON's types. Pending minibatches are stored as failed."""
        failed = [list(position) for position in self._unfinished]
        return {"issued": self._issued, "served": self.samples_served, "failed": failed, "losses": self.total_failed}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self._issued, self.samples_served, self.total_failed = (snapshot[key] for key in ("issued", "served", "losses"))
        self.failed_minibatches = [Position(*position) for position in snapshot["failed"]]
        self._pending, self._retries, self._latest = {}, {}, None

    @property
    def _unfinished(self) -> list[Position]:
        return self.failed_minibatches + [position for held in self._pending.values() for position in held]

    def _position(self, issued: int) -> Position:
        epoch, step = divmod(issued, sum(map(self.steps, SPLITS)))
        for split in _SERVING_ORDER:
            if step < self.steps(split):
                break
            step -= self.steps(split)
        return Position(epoch, split, step)

    def _has_read(self, split: str, epoch: int) -> bool:
        through = sum(map(self.steps, _SERVING_ORDER[: _SERVING_ORDER.index(split) + 1]))
        return self.steps(split) > 0 and self._issued >= epoch * sum(map(self.steps, SPLITS)) + through

    @property
    def epoch_number(self) -> int:
        return self.samples_served // sum(map(self.rows, SPLITS))

    @property
    def train_ended(self) -> bool:
        return self._issued > 0 and self._has_read("train", self._position(self._issued - 1).epoch)

    @property
    def test_ended(self) -> bool:
        return self._issued > 0 and self._has_read("test", self._position(self._issued - 1).epoch)

    @property
    def last_minibatch(self) -> bool:
        latest = self._latest
        return latest is not None and self._has_read(latest.split, latest.epoch) and not self._unfinished

    @property
    def epoch_ended(self) -> bool:
        closing = next(split for split in ("validation", "train", "test") if self.steps(split))
        return self._latest is not None and self._latest.split == closing and self.last_minibatch


class SplitsLoader(Loader):
    """Over ``_splits``, each of which gives its rows for an array of indices."""

    _splits: Mapping[str, Rows | Shard]

    @property
    def class_lengths(self) -> tuple[int, int, int]:
        test, validation, train = (len(self._splits.get(split, ())) for split in SPLITS)
        return test, validation, train

    def fetch(self, split: str, indices: np.ndarray) -> Rows:
        return self._splits[split][indices]


class ShardLoader(SplitsLoader):
    """A worker's loader. For a shard that streams from disk, it has the kernel read ahead in the shuffled order."""

    def __init__(self, shards: Mapping[str, Rows | Shard], **options: Any) -> None:
        super().__init__(**options)
        self._splits, self._options = shards, options
        self._scout: ShardLoader | None = None  # It is further on in the order, of which a loader holds one window.
        self._hinted = (0, 0)  # The epoch, and how far into it.

    def _will_read(self, split: str, epoch: int, start: int, stop: int) -> None:
        shard = self._splits[split]
        if split != "train" or not isinstance(shard, Shard) or not shard.streamed_bytes:
            return
        ahead = max(_BYTES_AHEAD * len(shard) // shard.streamed_bytes, 1)
        first = max(start, self._hinted[1]) if self._hinted[0] == epoch else start
        if first < min(stop + ahead, self.rows(split)):
            self._scout = self._scout or ShardLoader(self._splits, **self._options)
            self._hinted = epoch, min(stop + 2 * ahead, self.rows(split))
            shard.prefetch(self._scout._indices(split, epoch, first, self._hinted[1]))
