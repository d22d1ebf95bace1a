"""Tree aggregation that fits the driver's limits.

PySpark's own ``treeAggregate`` cannot be told how many values may reach the driver, and leaves each of its shuffles on
the executors' disks until the driver next collects garbage.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeVar

from pyspark import RDD, SparkContext

from sparktrain.errors import TrainingError
from sparktrain.spark import jvm

R = TypeVar("R")
_MIB = 2**20
_LARGEST_RECORD = 2**31 - 16 * _MIB


@dataclass(frozen=True)
class Tree:
    """At most ``most_leaves`` workers' values go straight to the driver, or else at most ``most_roots`` merged ones."""

    depth: int
    most_leaves: float = math.inf
    most_roots: float = math.inf

    @classmethod
    def within_limits(cls, context: SparkContext, depth: int, workers: int, values: int, counters: int) -> Tree:
        """For results of that many floats, which are float32 from one worker and float64 once they are merged."""
        leaf, root = (size * values + 8 * counters for size in (4, 8))
        needed = (root if workers > 1 else leaf) * 1.02 + 2**16
        limit, heap = jvm.result_limit(context), jvm.driver_heap(context)
        cause = f"A round's result, which holds the model and its optimizer's state, takes {needed / _MIB:,.1f} MB"
        smaller = "set average_optimizer_state=False to send less"
        if needed > _LARGEST_RECORD:
            raise TrainingError(f"{cause}, but Spark cannot send more than 2 GB at once. Freeze layers, or {smaller}.")
        for setting, has, wanted in (("maxResultSize", limit, needed), ("memory", heap, 2 * needed)):
            if wanted > has:
                raise TrainingError(
                    f"{cause}, but spark.driver.{setting} is {has / _MIB:,.1f} MB. Start the session with "
                    f"spark.driver.{setting}={math.ceil(2 * wanted / _MIB)}m or more, or {smaller}."
                )
        room = min(limit, max(heap / 4, needed))
        return cls(depth, max(room // (leaf * 1.02 + 2**15), 1), room // needed)

    def widths(self, leaves: int) -> list[int]:
        """The partitions of each level that merges on the executors."""
        widths, width = [], leaves
        scale = max(math.ceil(leaves ** (1 / self.depth)), 2)
        while width > scale + width / scale:  # As in Spark: only where another level saves time.
            widths.append(width := width // scale)
        if width > (self.most_roots if widths else self.most_leaves):
            widths[-1:] = [int(min(self.most_roots, max(width // 2, 1) if not widths else width))]
        return widths

    def aggregate(self, rdd: RDD[Any], value_of: Callable[[int, Iterable[Any]], R], merge: Callable[[R, R], R]) -> R:
        """Merge what ``value_of`` gives for each partition's number and records."""
        with ExitStack() as shuffles:
            for width in self.widths(rdd.getNumPartitions()):
                rdd = jvm.shuffle(jvm.map_to_bytes(rdd, partial(_addressed, value_of, width)), width)
                shuffles.callback(jvm.delete_shuffle, rdd, wait=False)
                value_of = partial(_merged, merge)
            return reduce(merge, rdd.mapPartitionsWithIndex(partial(_listed, value_of)).collect())


def _listed(value_of: Callable[[int, Iterable[Any]], R], partition: int, records: Iterable[Any]) -> list[R]:
    return [value_of(partition, records)]


def _addressed(
    value_of: Callable[[int, Iterable[Any]], Any], width: int, partition: int, records: Iterable[Any]
) -> Iterator[bytes]:
    value = pickle.dumps(value_of(partition, records), pickle.HIGHEST_PROTOCOL)
    yield jvm.address(partition % width)
    yield value


def _merged(merge: Callable[[R, R], R], partition: int, records: Iterable[bytes]) -> Any:
    """When a fetch fails, the input just ends and Spark discards the task. Raising here would hide why it failed."""
    values = map(pickle.loads, records)
    first = next(values, None)
    return None if first is None else reduce(merge, values, first)
