"""Permutation importance: how much the loss rises when a column's values are those of other rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparktrain.data.batch import Batch
from sparktrain.data.dataset import DataSet, Matrix, MultiDataSet, Rows
from sparktrain.data.encoding.encoder import Block, Encoder
from sparktrain.data.encoding.inputs import Input
from sparktrain.data.normalize import FeaturewiseNormalizer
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

    def loss(rows: Rows) -> float:
        """A module may write to its input, which the next column's rows share."""
        return network.score(rows[np.arange(len(rows))] if predictor.model.is_users_code else rows)[1]

    whole = Rises(0.0, np.zeros(len(columns)))
    for block in predictor.blocks(batches):
        drawn = others.take(random.integers(len(others), size=len(block)))
        usual = loss(rows := encoder.encode(block, for_training=False))
        losses = np.array([loss(shuffled) - usual for shuffled in _shuffled(encoder, block, drawn, rows)])
        whole = whole.merge(Rises(len(block) if block.weights is None else float(block.weights.sum()), losses))
    return whole


def _shuffled(encoder: Encoder, block: Block, drawn: Block, rows: Any) -> Iterator[Rows]:
    """For each feature column, the block's encoded ``rows`` with that column's values from ``drawn``.

    Both blocks are encoded once, and a column's features are swapped. Only where a feature may depend on other columns
    are the rows encoded anew for each.
    """
    if encoder.preprocessed or not all(isinstance(part.normalizer, FeaturewiseNormalizer) for part in encoder.inputs):
        for column in encoder.feature_columns:
            yield encoder.encode(_with_column(encoder, block, drawn, column), for_training=False)
        return
    swaps = [_swap(*parts) for parts in zip(encoder.inputs, block.inputs, drawn.inputs, strict=True)]
    for column in encoder.feature_columns:
        if isinstance(inputs := encoder.joined([swap(column) for swap in swaps]), MultiDataSet):
            yield replace(inputs, labels=rows.labels, labels_masks=rows.labels_masks, weights=rows.weights)
        else:
            yield DataSet(inputs, rows.labels, rows.weights)


def _swap(part: Input, values: list[object], drawn: list[object]) -> Callable[[str], Matrix]:
    """The function that gives the encoded input with one column's features drawn. It reuses a dense matrix."""
    own, theirs = part.encode(values), part.encode(drawn)
    if part.kind == "tensor":
        return lambda column: theirs if column in part.columns else own
    if isinstance(own, Batch):
        return lambda column: own.with_column(theirs, part.columns.index(column))
    edges = accumulate((feature.width for feature in part.features), initial=0)
    spans = {name: slice(*pair) for name, pair in zip(part.columns, pairwise(edges), strict=True)}
    if sparse.issparse(own):
        return lambda column: _sparse_swap(own.tocoo(), theirs.tocoo(), spans[column]) if column in spans else own
    mixed, span = own.copy(), slice(0)

    def swap(column: str) -> Matrix:
        nonlocal span
        mixed[:, span] = own[:, span]
        span = spans.get(column, slice(0))
        mixed[:, span] = theirs[:, span]
        return mixed

    return swap


def _sparse_swap(own: sparse.coo_array, theirs: sparse.coo_array, span: slice) -> sparse.csr_array:
    kept, taken = (own.col < span.start) | (own.col >= span.stop), (theirs.col >= span.start) & (theirs.col < span.stop)
    data, *places = (np.r_[getattr(own, name)[kept], getattr(theirs, name)[taken]] for name in ("data", "row", "col"))
    return sparse.csr_array((data, tuple(places)), own.shape)


def _with_column(encoder: Encoder, block: Block, drawn: Block, column: str) -> Block:
    inputs = [
        [theirs if name == column else own for name, own, theirs in zip(part.columns, *values, strict=True)]
        for part, *values in zip(encoder.inputs, block.inputs, drawn.inputs, strict=True)
    ]
    return replace(block, inputs=inputs)
