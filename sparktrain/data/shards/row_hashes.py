"""Hashes of the rows that have been read. They follow from a row's values, and not from its place or its batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparktrain.data import arrow
from sparktrain.data.columns.tensors import Sequences
from sparktrain.data.dataset import Matrix
from sparktrain.data.encoding.encoder import Block, Encoder
from sparktrain.data.encoding.preprocessing import Preprocessed
from sparktrain.data.indexing import ranges
from sparktrain.data.shards import checksums
from sparktrain.data.sql_types.collations import keys_of
from sparktrain.data.vocabulary import digests_of
from sparktrain.kernels import hashes as kernels
from sparktrain.randomness import scramble


def stable_values(encoder: Encoder, batch: pa.RecordBatch, block: Block) -> list[list[Any]]:
    """Each input's columns, in a form that is the same before and after the encoder is fitted."""
    return [
        [pa.array(part.pickled(columns), pa.large_binary())]
        if isinstance(part, Preprocessed)
        else [
            _collated(feature.stable(array, values), getattr(feature, "collation", None))
            for feature, array, values in zip(part.features, part.raw(batch), columns, strict=True)
        ]
        for part, columns in zip(encoder.inputs, block.inputs, strict=True)
    ]


def _collated(values: Any, collation: str | None) -> Any:
    if collation is None or not isinstance(values, pa.DictionaryArray):
        return values
    return pa.DictionaryArray.from_arrays(values.indices, keys_of(values.dictionary, collation))


def of_rows(parts: Sequence[Sequence[Any]], rows: int) -> tuple[np.ndarray, list[Matrix]]:
    """One hash of each row's values in all the parts' columns, and each column's ``cells``."""
    hashes, found = np.zeros(rows, np.uint64), []
    for columns in parts:
        place = 0  # It runs on through a part, so numbers give the same hash as columns and as one vector.
        for values in columns:
            found.append(own := cells(values))
            # One batch may have rows of equal lengths where another is ragged.
            lengths = np.diff(values.offsets) if isinstance(values, Sequences) else own.shape[1]
            hashes += checksums.row_hashes(own, place)
            hashes += np.asarray(lengths, np.uint64)
            place += own.shape[1]
        hashes = scramble(hashes, 0)
    return hashes, found


def cells(values: pa.Array | Matrix | Sequences) -> Matrix:
    """A uint64 for each value. Zeros give zero, as one batch may be dense where another is sparse."""
    if isinstance(values, Sequences):
        offsets = values.offsets * math.prod(values.values.shape[1:])
        places = ranges(np.zeros(len(values), np.int64), np.diff(offsets))
        shape = len(values), places.max(initial=0) + 1
        return sparse.csr_array((_of_numbers(values.values.ravel()), places, offsets), shape)
    if sparse.issparse(values):
        return sparse.csr_array((_of_numbers(values.data), values.indices, values.indptr), values.shape)
    if isinstance(values, pa.Array):
        hashes = _of_numbers(arrow.to_float64(values)) if arrow.is_number(values.type) else digests_of(values)
    else:
        hashes = _of_numbers(values)
    return hashes[:, None] if hashes.ndim == 1 else hashes


def in_order(values: pa.Array) -> np.ndarray:
    """A uint64 for each number or time, which sorts as they do. Null comes first."""
    if not arrow.is_number(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    numbers = arrow.to_float64(values) + 0
    bits = numbers.view(np.uint64)
    return np.where(np.isnan(numbers), np.uint64(0), np.where(numbers < 0, ~bits, bits | np.uint64(2**63)))


def _of_numbers(values: np.ndarray) -> np.ndarray:
    numbers, hashes = np.ascontiguousarray(values, np.float64), np.empty(values.shape, np.uint64)
    if kernels.hash_numbers(numbers.reshape(-1).view(np.uint64), hashes.reshape(-1)):
        return hashes
    numbers = numbers + 0  # -0.0 is 0.0.
    numbers[np.isnan(numbers)] = np.inf  # NaN has many forms.
    return scramble(numbers.view(np.uint64), 0)  # A round number has few bits set, and would give a weak hash.
