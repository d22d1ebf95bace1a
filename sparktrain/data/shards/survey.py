"""What a model may learn of the encoded training rows before its first round."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain.data.batch import Batch, Layout
from sparktrain.data.dataset import DataSet
from sparktrain.data.shards.shard import Shard

_MOST_ROWS, _MOST_VALUES = 2**15, 2**22


@dataclass(frozen=True, eq=False)
class Survey:
    rows: int
    counts: np.ndarray  # For each flag, the rows in which it is not zero.
    samples: dict[int, DataSet]  # By worker: rows at even distances, with the chosen numbers alone.

    @classmethod
    def of(cls, rows: DataSet, layout: Layout, chosen: np.ndarray, sampled: slice = slice(None)) -> Survey:
        batch = Batch.of(rows.features, layout)
        counts = np.zeros(layout.flags, np.int64)
        if batch.codes is not None:
            counts += np.bincount((batch.codes + layout.code_flags)[batch.codes >= 0], minlength=len(counts))
        for bag, flags in zip(batch.bags, batch.layout.bag_flags, strict=True):
            counts[flags.start : flags.stop] += np.bincount(bag.keys, minlength=len(flags))
        numbers = np.zeros((len(rows), 0), np.float32) if batch.numbers is None else batch.numbers
        sample = DataSet(numbers, rows.labels, rows.weights)[sampled]
        sample.features = sample.features[:, chosen]
        return cls(len(rows), counts, {0: sample})

    def merge(self, other: Survey) -> Survey:
        return Survey(self.rows + other.rows, self.counts + other.counts, self.samples | other.samples)

    @property
    def sample(self) -> DataSet:
        return _joined([each for _, each in sorted(self.samples.items())])


def of_shard(chosen: np.ndarray, layout: Layout, rows: int, worker: int, shards: Mapping[str, Shard]) -> Survey | None:
    """Survey one shard. ``rows`` counts those of all shards, and the sample's size does not grow with it."""
    shard, counts, samples = shards["train"], np.zeros(layout.flags, np.int64), []
    stride = math.ceil(rows / min(_MOST_ROWS, _MOST_VALUES // max(len(chosen), 1)))
    step = min(max(_MOST_VALUES // max(len(layout.numbers), 1), 1024), 8192)
    for start in range(0, len(shard), step):
        block = shard[np.arange(start, min(start + step, len(shard)))]
        assert isinstance(block, DataSet)
        found = Survey.of(block, layout, chosen, slice(-start % stride, None, stride))
        counts += found.counts
        samples.append(found.sample)
    return Survey(len(shard), counts, {worker: _joined(samples)}) if samples else None


def merged(one: Any, other: Any) -> Any:
    """Merge two workers' surveys of any kind. A worker without rows has none."""
    return one or other if one is None or other is None else one.merge(other)


def _joined(parts: list[DataSet]) -> DataSet:
    weights = None if parts[0].weights is None else np.concatenate([part.weights for part in parts])
    return DataSet(
        np.vstack([part.features for part in parts]), np.concatenate([part.labels for part in parts]), weights
    )
