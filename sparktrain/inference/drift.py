"""How far some rows are from those of training, by the population stability index of each column and of the outputs.

A column is compared as the model sees it, in parts: each of its numbers, and which of its flags or ids are set.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparktrain.data.batch import Layout, matrix_of
from sparktrain.data.dataset import Matrix
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.errors import DataError
from sparktrain.inference.predictor import Predictor, Task
from sparktrain.serialization import storable

if TYPE_CHECKING:
    import pandas as pd

PREDICTION = "prediction"
_FEW_VALUES, _DECILES = 20, np.arange(1, 10) / 10
_EDGES = _FEW_VALUES + 1
_MOST_PARTS = 256  # Of one column.
_LEAST_SHARE = 1e-4  # What an empty bin counts as.


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Profile:
    """A histogram of each part, over a sample of the training rows."""

    owners: np.ndarray  # The place of each part's column. The outputs come after the last.
    edges: np.ndarray  # A rising row for each part, padded with infinity.
    shares: np.ndarray

    @classmethod
    def of(cls, predictor: Predictor, sample: Matrix) -> Profile:
        owners, parts = zip(
            *_parts(predictor.encoder.inputs[0].layout, sample, predictor.raw_outputs(sample)), strict=True
        )
        edges = np.stack(list(map(_edges, parts)))
        counts = _counts(edges, parts)
        return cls(owners=np.array(owners), edges=edges, shares=_shares(counts).astype(np.float32))

    def tallies(self, predictor: Predictor, batches: Iterable[pa.RecordBatch], task: Task) -> Tallies:
        predictor, part = replace(predictor, calibration=None, _networks={}), predictor.encoder.inputs[0]
        whole = Tallies(0, np.zeros(self.shares.shape), *np.zeros((2, len(part.features))))
        for batch in predictor.cut(batches):
            values = part.read(batch)
            outputs = predictor.network(task.gpu).forward(encoded := part.encode(values))
            counts = _counts(self.edges, [own for _, own in _parts(part.layout, matrix_of(encoded), outputs)])
            are_null = [np.asarray(array.is_null(nan_is_null=True)) for array in part.raw(batch)]
            masks = (column.unseen_rows(own) for column, own in zip(part.features, values, strict=True))
            unseen = [
                np.nan if mask is None else (mask & ~null).sum() for mask, null in zip(masks, are_null, strict=True)
            ]
            whole = whole.merge(Tallies(len(batch), counts, np.sum(are_null, axis=1), np.array(unseen)))
        return whole

    def compared(self, encoder: Encoder, tallies: Tallies) -> pd.DataFrame:
        """A column's index is that of its part that has moved the most."""
        import pandas as pd

        if not tallies.rows:
            raise DataError("The data is empty. Check the filters that made it.")
        now, then = (np.maximum(shares, _LEAST_SHARE) for shares in (_shares(tallies.counts), self.shares))
        columns, indices = encoder.given_features, np.zeros(len(encoder.given_features) + 1)
        np.maximum.at(indices, self.owners, ((now - then) * np.log(now / then)).sum(axis=1))
        table = pd.DataFrame(
            {
                "column": [*(column.column for column in columns), PREDICTION],
                "psi": indices,
                "nulls": np.r_[tallies.nulls / tallies.rows, 0],
                "unseen": np.r_[tallies.unseen / tallies.rows, np.nan],
            }
        )
        return table[[*(not column.is_left_out for column in columns), True]].reset_index(drop=True)


@dataclass(frozen=True, eq=False)
class Tallies:
    """Counts over any set of rows: in each part's bins, and of each column's nulls and unseen values."""

    rows: int
    counts: np.ndarray
    nulls: np.ndarray
    unseen: np.ndarray

    def merge(self, other: Tallies) -> Tallies:
        return Tallies(*(total + vars(other)[name] for name, total in vars(self).items()))


def _parts(layout: Layout, rows: Matrix, outputs: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each part's column and values. Those of flags are their places, and -1 for each row that sets none."""
    count = rows.shape[0]
    if sparse.issparse(rows):
        entries = sparse.coo_array(rows)
        order = np.flatnonzero(entries.data)
        order = order[np.argsort(entries.col[order], kind="stable")]
        places, owners, values = entries.col[order], entries.row[order], entries.data[order]
    for column, (start, span) in enumerate(zip(layout.starts.tolist(), layout.spans, strict=True)):
        first_flag, stop = start + span.numbers, start + span.width
        for place in range(start, first_flag, span.numbers // _MOST_PARTS + 1):
            if sparse.issparse(rows):
                own = slice(*places.searchsorted([place, place + 1]))
                yield column, np.r_[values[own], np.zeros(count - len(values[own]), values.dtype)]
            else:
                yield column, rows[:, place]
        if first_flag < stop:
            if sparse.issparse(rows):
                own = slice(*places.searchsorted([first_flag, stop]))
                setting, flags = owners[own], places[own] - first_flag
            else:
                setting, flags = np.nonzero(rows[:, first_flag:stop])
            yield column, np.r_[flags, np.full(count - np.count_nonzero(np.bincount(setting)), -1)]
    for own in outputs.reshape(count, -1).T[:_MOST_PARTS]:
        yield len(layout.spans), own


def _edges(values: np.ndarray) -> np.ndarray:
    """Few values get a bin each, and many get ten bins. An edge lies between two values, out of rounding's reach."""
    distinct = np.unique(values).astype(np.float64)
    edges, margin = distinct[:-1] / 2 + distinct[1:] / 2, np.diff(distinct).min(initial=1) / 2
    if len(distinct) <= _FEW_VALUES:
        edges = np.r_[distinct[0] - margin, edges, distinct[-1] + margin]
    else:
        below = distinct.searchsorted(np.quantile(values, _DECILES, method="lower"))
        edges = np.unique(np.r_[edges[np.minimum(below, len(edges) - 1)], [-0.5] if values.dtype.kind == "i" else []])
    return np.pad(edges, (0, _EDGES - len(edges)), constant_values=np.inf)


def _counts(edges: np.ndarray, parts: Iterable[np.ndarray]) -> np.ndarray:
    pairs = zip(edges, parts, strict=True)
    return np.stack([np.bincount(own.searchsorted(values), minlength=_EDGES + 1) for own, values in pairs])


def _shares(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(axis=1, keepdims=True)
