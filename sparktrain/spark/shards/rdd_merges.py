"""A tree of merges over an RDD, in which no JVM ever holds a large value whole.

PySpark's own ``treeAggregate`` cannot be told how many values may reach the driver, and leaves each of its shuffles on
the executors' disks until the driver next collects garbage.
"""

from __future__ import annotations

import math
import pickle
import struct
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pyspark import RDD

from sparktrain.errors import TrainingError
from sparktrain.spark import frames, jvm, parcels
from sparktrain.spark.shards.merge_tree import Tree

R = TypeVar("R")
ValueOf = Callable[[int, Iterable[Any]], R]
_HEADER = struct.Struct("!16s4q")  # A value's name and size, a part's number and size, and the block's start in that.
_BLOCK_BYTES = 2**18  # A JVM collects much larger arrays slowly.
_FETCHES = 4


def aggregate(
    tree: Tree,
    rdd: RDD[Any],
    value_of: ValueOf[R],
    merge: Callable[[R, R], R],
    limit: float,
    folder: Path | None = None,
) -> R:
    """Merge what ``value_of`` gives for each partition's number and records.

    A job returns at most ``limit`` bytes. Large arrays go through ``folder``, if there is one that all tasks reach.
    """
    with ExitStack() as cleanup:
        cleanup.callback(parcels.remove, folder)

        def shuffled(partitions: int, parts: int) -> RDD[bytes]:
            addressed = jvm.map_to_bytes(rdd, partial(_addressed, value_of, folder, partitions, parts))
            cleanup.callback(jvm.delete_shuffle, blocks := jvm.shuffle(addressed, partitions), wait=False)
            return blocks

        width, size = rdd.getNumPartitions(), tree.leaf_bytes
        for width in tree.widths(rdd.getNumPartitions()):
            rdd = shuffled(width, 1)
            value_of, size = partial(_merged, merge), tree.root_bytes
        if width * size <= limit or folder:
            blocks = jvm.map_to_bytes(rdd, partial(_blocks, value_of, folder))
            return reduce(merge, _whole_values(blocks.collect()))
        # The values wait in a shuffle's files, and the driver fetches them a part at a time.
        parts = math.ceil(size / limit)
        waiting = shuffled(width * parts, parts)
        return reduce(merge, (_fetched(waiting, range(root * parts, (root + 1) * parts)) for root in range(width)))


def _blocks(
    value_of: ValueOf[object], folder: Path | None, partition: int, records: Iterable[object]
) -> Iterator[bytes]:
    """Yield the parts of the value's pickle in blocks."""
    parts, name = parcels.parts_of(parcels.through(folder, value_of(partition, records)), _BLOCK_BYTES), uuid.uuid4()
    whole = sum(map(len, parts))
    for number, part in enumerate(parts):
        for start in range(0, len(part), _BLOCK_BYTES):
            yield _HEADER.pack(name.bytes, whole, number, len(part), start) + part[start : start + _BLOCK_BYTES]


def _addressed(
    value_of: ValueOf[object],
    folder: Path | None,
    partitions: int,
    parts: int,
    partition: int,
    records: Iterable[object],
) -> Iterator[bytes]:
    """Yield the value's blocks, which are spread over ``parts`` neighbouring partitions."""
    for number, block in enumerate(_blocks(value_of, folder, partition, records)):
        yield frames.address((partition * parts + number % parts) % partitions)
        yield block


def _whole_values(blocks: Iterable[bytes]) -> Iterator[Any]:
    """Yield each value, once all of its blocks have come."""
    begun, found = defaultdict[bytes, dict[int, np.ndarray]](dict), Counter[bytes]()
    for block in blocks:
        name, whole, number, size, start = _HEADER.unpack_from(block)
        if number not in (parts := begun[name]):
            parts[number] = np.empty(size, np.uint8)
        data = np.frombuffer(block, np.uint8, offset=_HEADER.size)
        parts[number][start : start + len(data)] = data
        found[name] += len(data)
        if found[name] == whole:
            yield pickle.loads(parts.pop(0).data, buffers=[part for _, part in sorted(begun.pop(name).items())])


def _merged(merge: Callable[[R, R], R], partition: int, blocks: Iterable[bytes]) -> Any:
    """Merge the values that a partition's blocks hold.

    When a fetch fails, the input just ends and Spark discards the task. Raising here would hide why it failed.
    """
    values = _whole_values(blocks)
    first = next(values, None)
    return None if first is None else reduce(merge, values, first)


def _fetched(blocks: RDD[bytes], parts: range) -> Any:
    """Fetch one value from those partitions, with a job for each.

    A task that Spark runs again between two parts makes another pickle, so the driver then starts afresh.
    """
    for _ in range(_FETCHES):
        for value in _whole_values(block for part in parts for block in jvm.only(blocks, [part]).collect()):
            return value
    raise TrainingError(
        f"Executors were lost {_FETCHES} times as the driver fetched one round's result. See their logs for why."
    )
