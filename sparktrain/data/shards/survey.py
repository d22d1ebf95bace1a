"""What a model may learn of the encoded training rows before its first round."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from sparktrain.data.dataset import DataSet
from sparktrain.data.ids import Ids, split
from sparktrain.data.shards.shard import Shard

_MOST_ROWS, _MOST_VALUES = 2**15, 2**22


@dataclass(frozen=True, eq=False)
class Survey:
    rows: int
    counts: np.ndarray  # For each feature, the rows in which it is not zero.
    samples: dict[int, DataSet]  # By worker: rows at even distances, with the chosen features alone.

    @classmethod
    def of(cls, rows: DataSet, chosen: np.ndarray, sampled: slice = slice(None)) -> Survey:
        x, sample = rows.features, rows[sampled]
        is_sparse = sparse.issparse(x)
        counts = np.bincount(x.indices, minlength=x.shape[1]) if is_sparse else np.count_nonzero(x, axis=0)
        sample.features = sample.features[:, chosen].toarray() if is_sparse else sample.features[:, chosen]
        return cls(len(rows), counts, {0: sample})

    @property
    def sample(self) -> DataSet:
        return _joined([each for _, each in sorted(self.samples.items())])


def of_shard(
    chosen: np.ndarray, ids: Sequence[Ids], width: int, rows: int, worker: int, shards: Mapping[str, Shard]
) -> Survey | None:
    """``rows`` counts those of all shards. The sample's size does not grow with it. Ids are left out."""
    width -= sum(len(each.counts) for each in ids)
    shard, counts, samples = shards["train"], np.zeros(width, np.int64), []
    stride = math.ceil(rows / min(_MOST_ROWS, _MOST_VALUES // max(len(chosen), 1)))
    step = min(max(_MOST_VALUES // max(width, 1), 1024), 8192)
    for start in range(0, len(shard), step):
        block = shard[np.arange(start, min(start + step, len(shard)))]
        assert isinstance(block, DataSet)
        block.features = split(block.features, ids)[0]
        found = Survey.of(block, chosen, slice(-start % stride, None, stride))
        counts += found.counts
        samples.append(found.sample)
    return Survey(len(shard), counts, {worker: _joined(samples)}) if samples else None


def merged(one: Survey | None, other: Survey | None) -> Survey | None:
    if one is None or other is None:
        return one or other
    return Survey(one.rows + other.rows, one.counts + other.counts, one.samples | other.samples)


def _joined(parts: list[DataSet]) -> DataSet:
    weights = None if parts[0].weights is None else np.concatenate([each.weights for each in parts])
    return DataSet(
        np.vstack([each.features for each in parts]), np.concatenate([each.labels for each in parts]), weights
    )
