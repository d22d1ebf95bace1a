"""Bytes and Python values as rows of a DataFrame, in pieces that fit Spark Connect's messages."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain.spark import tasks

R = TypeVar("R")
SCHEMA = "source int, piece int, record binary"
PIECE_BYTES = 8 * 2**20


def of_value(source: int, value: object) -> Iterator[pa.RecordBatch]:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    for piece, start in enumerate(range(0, len(data), PIECE_BYTES)):
        numbers = {"source": pa.array([source], pa.int32()), "piece": pa.array([piece], pa.int32())}
        yield pa.record_batch({**numbers, "record": pa.array([data[start : start + PIECE_BYTES]], pa.binary())})


def values(rows: Iterable[Sequence[Any]]) -> dict[int, Any]:
    """Each source's value, in the order of the sources."""
    pieces = defaultdict[int, dict[int, bytes]](dict)
    for source, piece, record in rows:
        pieces[source][piece] = record
    return {
        source: pickle.loads(b"".join(record for _, record in sorted(pieces.pop(source).items())))
        for source in sorted(pieces)
    }


def merged(frame: DataFrame, merge: Callable[[R, R], R], widths: Sequence[int]) -> list[R]:
    """The frame's values, after a level of merges on the executors for each of ``widths``."""
    for width in widths:
        frame = dealt(frame, F.col("source") % width, width).mapInArrow(partial(_merge_level, merge), SCHEMA)
    return list(values(frame.collect()).values())


def _merge_level(merge: Callable[[R, R], R], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    found = values(row for batch in batches for row in zip(*batch.to_pydict().values(), strict=True))
    if found:
        yield from of_value(tasks.task_context().partitionId(), reduce(merge, found.values()))


def dealt(frame: DataFrame, number: Any, partitions: int) -> DataFrame:
    """A partition for each value of ``number``, from 0 up. Spark partitions by a hash, so each gets a key to match."""
    keys, key = dict[int, int](), 0
    while len(keys) < partitions:
        keys.setdefault(_murmur3(key) % partitions, key)
        key += 1
    return frame.repartition(
        partitions, F.array(*(F.lit(keys[each]) for each in range(partitions)))[number.cast("int")]
    )


def _murmur3(value: int) -> int:
    """Spark's ``hash`` of an int."""

    def times(a: int, b: int, rotation: int = 0) -> int:
        product = a * b & 0xFFFFFFFF
        return (product << rotation | product >> 32 - rotation) & 0xFFFFFFFF

    state = times(42 ^ times(times(value, 0xCC9E2D51, 15), 0x1B873593), 1, 13)
    state = (state * 5 + 0xE6546B64 & 0xFFFFFFFF) ^ 4
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = times(state ^ state >> shift, factor)
    return state - (state >> 31 << 32)
