"""A hash for each row that has been read. It follows from the row's values, and not from its place or its batch."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from sparktrain.data import arrow
from sparktrain.data.dataset import Matrix
from sparktrain.data.encoding.encoder import Block, Encoder
from sparktrain.data.encoding.features.base import Feature
from sparktrain.data.encoding.features.hashing import HashedFeature
from sparktrain.data.encoding.features.ids import IdFeature
from sparktrain.data.encoding.features.tensors import Sequences
from sparktrain.data.indexing import ranges
from sparktrain.data.shards import checksums
from sparktrain.randomness import scramble


def of_rows(encoder: Encoder, batch: pa.RecordBatch, block: Block, salt: int) -> np.ndarray:
    """``block`` is what the encoder read from the batch. The hashes are the same before and after it is fitted."""
    if encoder.preprocessed:
        inputs = [[pa.array(encoder.preprocessed.pickled(block.inputs[0]), pa.large_binary())]]
    else:
        inputs = [
            [_stable(feature, batch, values) for feature, values in zip(each.features, columns, strict=True)]
            for each, columns in zip(encoder.inputs, block.inputs, strict=True)
        ]
    hashes = np.zeros(len(block), np.uint64)
    for part in (*inputs, *([each] for each in (*block.labels, block.weights) if each is not None)):
        place = 0  # It runs on through an input, so numbers give the same hash as columns and as one vector.
        for values in part:
            cells = _cells(values)
            # One batch may have rows of equal lengths where another is ragged.
            lengths = np.diff(values.offsets) if isinstance(values, Sequences) else cells.shape[1]
            hashes += checksums.row_hashes(cells, place) + np.asarray(lengths, np.uint64)
            place += cells.shape[1]
        hashes = scramble(hashes, salt)
    return hashes


def of_categories(values: pa.Array) -> np.ndarray:
    encoded = values if isinstance(values, pa.DictionaryArray) else pc.dictionary_encode(values, "encode")
    distinct = encoded.dictionary
    if pa.types.is_timestamp(distinct.type):
        distinct = distinct.cast(pa.int64())
    return np.frombuffer(b"".join(map(_digest, distinct.to_pylist())), "<u8")[encoded.indices.to_numpy()]


def _stable(feature: Feature, batch: pa.RecordBatch, values: Any) -> pa.Array | Matrix | Sequences:
    """How a string is cut into tokens is settled only by fitting, so the string itself stands for them."""
    if isinstance(feature, IdFeature) and feature.is_bag:
        sums = np.cumsum(np.append(np.uint64(0), of_categories(values.flatten())))
        return np.diff(sums[values.offsets.to_numpy()]) >> np.uint64(12)
    if not isinstance(feature, HashedFeature):
        return values
    column = batch.column(feature.column)
    return values[0] if arrow.is_list(column.type) else pc.dictionary_encode(column, "encode")


def _cells(values: pa.Array | Matrix | Sequences) -> Matrix:
    """A uint64 for each value. Zeros give zero, as one batch may be dense where another is sparse."""
    if isinstance(values, Sequences):
        offsets = values.offsets * math.prod(values.values.shape[1:])
        places = ranges(np.zeros(len(values), np.int64), np.diff(offsets))
        shape = len(values), places.max(initial=0) + 1
        return sparse.csr_array((_of_numbers(values.values.ravel()), places, offsets), shape)
    if sparse.issparse(values):
        return sparse.csr_array((_of_numbers(values.data), values.indices, values.indptr), values.shape)
    if isinstance(values, pa.Array):
        cells = _of_numbers(arrow.to_float64(values)) if arrow.is_number(values.type) else of_categories(values)
    else:
        cells = _of_numbers(values)
    return cells[:, None] if cells.ndim == 1 else cells


def _of_numbers(values: np.ndarray) -> np.ndarray:
    numbers = values.astype(np.float64) + 0  # -0.0 is 0.0.
    numbers[np.isnan(numbers)] = np.inf  # NaN has many forms.
    return scramble(numbers.view(np.uint64), 0)  # A round number has few bits set, and would give a weak hash.


def _digest(value: object) -> bytes:
    if isinstance(value, float) and value.is_integer():  # pandas turns whole numbers with gaps into floats.
        value = int(value)
    return hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
