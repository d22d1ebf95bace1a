"""Permutation importance: how much the loss rises when a column's values are those of other rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from sparktrain.data.encoding.encoder import Block, Encoder
from sparktrain.errors import DataError
from sparktrain.inference.predictor import Predictor, Task
from sparktrain.inference.sample import Sample


@dataclass(frozen=True, eq=False)
class Rises:
    """Weighted totals over any set of rows, with one for each feature column."""

    weight: float
    losses: np.ndarray

    def merge(self, other: Rises) -> Rises:
        return Rises(self.weight + other.weight, self.losses + other.losses)

    def by_column(self, columns: Sequence[str]) -> dict[str, float]:
        if not self.weight:
            raise DataError("The data has only weights of zero. Check the weights that made it.")
        return dict(sorted(zip(columns, (self.losses / self.weight).tolist(), strict=True), key=lambda pair: -pair[1]))


def sample_rows(predictor: Predictor, batches: Iterable[pa.RecordBatch], task: Task) -> Sample:
    return Sample.of(batches, min(4 * predictor.encoder.rows_in_a_batch, 4096), task.random("sample"))


def rises(donors: pa.RecordBatch, predictor: Predictor, batches: Iterable[pa.RecordBatch], task: Task) -> Rises:
    """The values come from a sample of the whole table, as shuffling a sorted one's batches changes little."""
    encoder, network, random = predictor.encoder, predictor.network(task.gpu), task.random("importance")
    others, columns = encoder.read(donors), encoder.feature_columns

    def loss(block: Block) -> float:
        return network.score(encoder.encode(block, for_training=False))[1]

    whole = Rises(0.0, np.zeros(len(columns)))
    for block in map(encoder.read, predictor.cut(batches)):
        drawn, usual = others.take(random.integers(len(others), size=len(block))), loss(block)
        losses = np.array([loss(_with_column(encoder, block, drawn, column)) - usual for column in columns])
        whole = whole.merge(Rises(len(block) if block.weights is None else float(block.weights.sum()), losses))
    return whole


def _with_column(encoder: Encoder, block: Block, drawn: Block, column: str) -> Block:
    inputs = [
        [theirs if name == column else own for name, own, theirs in zip(part.columns, *values, strict=True)]
        for part, *values in zip(encoder.inputs, block.inputs, drawn.inputs, strict=True)
    ]
    return replace(block, inputs=inputs)
