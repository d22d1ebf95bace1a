"""Shapley values: each column's share of the difference between a row's output and the mean output.

They are measured from one central row, and then each column's mean share over the training rows moves into the base
value. So a row costs no more than with a single background row, and a model keeps no training row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from sparktrain.data.batch import matrix_of
from sparktrain.data.dataset import Matrix
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.heads.unlabelled import Unlabelled
from sparktrain.data.shards.shard import Shard
from sparktrain.randomness import generator

Output = Callable[[Matrix], np.ndarray]
_MOST_ORDERS, _USUAL_PASSES = 16, 256
_SAMPLE_ROWS, _SAMPLE_VALUES, _ROWS_IN_A_WALK = 2048, 2**22, 2**14


def is_possible(encoder: Encoder) -> bool:
    is_unlabelled = isinstance(encoder.labels[0], Unlabelled)
    return not (encoder.is_multi or encoder.events or is_unlabelled or encoder.inputs[0].kind == "tensor")


def orders_of(columns: int, *, is_additive: bool) -> list[np.ndarray]:
    """Draw the orders of the columns. Each is followed by its reverse, which splits any two's interaction exactly."""
    if is_additive or columns == 1:
        return [np.arange(columns)]
    random, pairs = generator(0, "explain"), max(min(_USUAL_PASSES // columns, _MOST_ORDERS) // 2, 1)
    return [order for drawn in map(random.permutation, [columns] * pairs) for order in (drawn, drawn[::-1])]


def contributions(output: Output, encoder: Encoder, rows: Matrix, orders: Sequence[np.ndarray]) -> np.ndarray:
    """The central row's output, and then each column's share, in the shape (1 + columns, rows, outputs).

    In each order, the columns take their own values one after another, and each is credited with the change it makes.
    """
    part, shares = encoder.inputs[0], None
    edges = np.r_[part.layout.starts[[not feature.is_left_out for feature in part.features]], part.width]
    for order in orders:
        walk = _sparse_walk(rows, edges, order) if sparse.issparse(rows) else _walk(rows, edges, order, encoder)
        before = output(next(walk))
        if shares is None:
            shares = np.zeros((1 + len(order), *before.shape))
            shares[0] = before
        for column, after in zip(order, map(output, walk), strict=True):
            shares[1 + column] += (after - before) / len(orders)
            before = after
    assert shares is not None
    return shares


def sample_of_shard(rows: int, width: int, worker: int, shards: Mapping[str, Shard]) -> dict[int, Matrix]:
    """Draw this worker's part of a sample of the ``rows`` training rows, each of which holds ``width`` values."""
    if not (own := len(shards["train"])):
        return {}
    size = min(math.ceil(min(_SAMPLE_ROWS, _SAMPLE_VALUES / width) * own / rows), own)
    drawn = generator(0, "explain", worker=worker).choice(own, size, replace=False)
    return {worker: matrix_of(shards["train"][drawn].features)}


def mean_shares(output: Output, encoder: Encoder, sample: Matrix, orders: Sequence[np.ndarray]) -> np.ndarray:
    """Estimate each column's mean share from a sample of the training rows, in the shape (columns, outputs).

    The whole sample gives their total. Fewer rows tell the columns apart, unless there are too many columns to walk.
    """
    mean, columns = output(sample).mean(axis=0), len(orders[0])
    if columns > _USUAL_PASSES:
        central = contributions(output, encoder, sample[:1], [np.arange(0)])[0]
        return np.repeat((mean - central) / columns, columns, axis=0)
    stride = math.ceil(sample.shape[0] * columns / min(_ROWS_IN_A_WALK, _SAMPLE_VALUES / len(mean)))
    shares = contributions(output, encoder, sample[::stride], orders[:2])
    means, spreads = shares.mean(axis=1), shares[1:].std(axis=1) + 1e-30
    return means[1:] + (mean - means.sum(axis=0)) * spreads / spreads.sum(axis=0)


def _walk(rows: np.ndarray, edges: np.ndarray, order: np.ndarray, encoder: Encoder) -> Iterator[Matrix]:
    mixed, spans = np.empty_like(rows), [slice(*ends) for ends in pairwise(edges)]
    mixed[:] = 0 if encoder.centre is None else encoder.centre
    yield mixed
    for column in order:
        mixed[:, spans[column]] = rows[:, spans[column]]
        yield mixed


def _sparse_walk(rows: Matrix, edges: np.ndarray, order: np.ndarray) -> Iterator[Matrix]:
    columns, is_own = np.searchsorted(edges, rows.indices, side="right") - 1, np.zeros(rows.nnz, bool)
    for column in (-1, *order):
        is_own |= columns == column
        yield sparse.csr_array((rows.data * is_own, rows.indices, rows.indptr), shape=rows.shape)
