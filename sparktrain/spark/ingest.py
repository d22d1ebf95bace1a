"""The one pass over the user's query: check and summarize the rows, and deal them to the workers.

The rows go, still unencoded, through a single shuffle, and the summaries go to extra partitions of the same shuffle.
Its files are the truth from which the shards are filled, and Spark rebuilds them when an executor is lost.
"""

from __future__ import annotations

import math
import pickle
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa
from pyspark import RDD
from pyspark.sql import DataFrame

from sparktrain.data.encoder import Encoder, Summary
from sparktrain.data.parcels import Packer, joined_summary
from sparktrain.errors import DataError
from sparktrain.spark import frames, jvm, tasks

_SLOTS_FOR_EACH_SUMMARY_PARTITION = 16


@dataclass(frozen=True, eq=False)
class _Report:
    """A bad value comes back as ``error`` and is not raised on the executor, where Spark would retry and bury it."""

    summary: Summary | None = None
    rows: Counter[int] = field(default_factory=Counter)  # By shard.
    error: DataError | None = None


def _pack(packer: Packer, first_shard: int, batches: Iterator[pa.RecordBatch]) -> Iterator[list[bytes]]:
    """The shuffle's records. Its partitions before ``first_shard`` take the reports."""
    partition = tasks.task_context().partitionId()

    def records() -> Iterator[bytes]:
        summary, rows = None, Counter[int]()
        try:
            for parcel, more in packer.parcels(batches, partition):
                yield jvm.address(first_shard + parcel.shard)
                yield pickle.dumps(parcel, pickle.HIGHEST_PROTOCOL)
                rows[parcel.shard] += len(parcel.block)
                summary = joined_summary(packer.encoder, summary, more)
            report = _Report(summary, rows)
        except DataError as error:
            report = _Report(error=error)
        yield jvm.address(partition % first_shard)
        yield pickle.dumps(report)

    with tasks.task_threads():
        spool = tasks.spooled(records())
        yield from map(list, zip(spool, spool, strict=True))


class Ingested:
    """The rows of a fit, dealt to ``shards`` shards. No job runs until ``summary`` is asked for."""

    def __init__(
        self,
        encoder: Encoder,
        frame: DataFrame,
        validation: DataFrame | float | None,
        workers: int | None,
        seed: int,
        *,
        keeps_order: bool,
    ) -> None:
        context = frame.sparkSession.sparkContext
        self._encoder = encoder
        self._first_shard = math.ceil(context.defaultParallelism / _SLOTS_FOR_EACH_SUMMARY_PARTITION)
        held_out = validation if isinstance(validation, float) else 0.0
        packer = Packer(encoder=encoder, workers=workers, seed=seed, held_out=held_out)

        def packed(frame: DataFrame, packer: Packer) -> RDD[bytes]:
            names = packer.encoder.columns
            ordered = frame if keeps_order else frames.in_repeatable_order(frame, names)
            return frames.map_to_bytes(ordered, names, partial(_pack, packer, self._first_shard))

        records = packed(frame, packer)
        self.shards = workers or max(records.getNumPartitions(), 1)
        if isinstance(validation, DataFrame):
            encoder = encoder.for_columns(validation.columns)
            packer = replace(packer, encoder=encoder, split="validation", workers=self.shards)
            records = records.union(packed(validation, packer))
        self._shuffled = jvm.shuffle(records, self._first_shard + self.shards)

    def summary(self) -> Summary:
        """Run the query, and return the summary of its training rows."""
        merge = partial(_merged, self._encoder)
        report = jvm.only(self._shuffled, range(self._first_shard)).map(pickle.loads).fold(_Report(), merge)
        if report.error is not None:
            raise report.error
        if report.summary is None:
            raise DataError("The training frame is empty. Check the filters and joins that made it.")
        self._rows = [report.rows[shard] for shard in range(self.shards)]
        return report.summary

    def rows(self, workers: int) -> list[int]:
        """How many rows each worker's ``parcels`` hold."""
        return [sum(self._rows[worker::workers]) for worker in range(workers)]

    def parcels(self, workers: int) -> RDD[bytes]:
        """A partition of pickled parcels for each worker. With fewer workers than shards, each takes several."""
        shards = range(self._first_shard, self._first_shard + self.shards)
        if workers == self.shards:
            return jvm.only(self._shuffled, shards)
        groups = [jvm.only(self._shuffled, shards[worker::workers]).coalesce(1) for worker in range(workers)]
        return self._shuffled.context.union(groups)

    def close(self) -> None:
        """Delete the shuffle's files now, and not when the driver next collects garbage."""
        jvm.delete_shuffle(self._shuffled)


def _merged(encoder: Encoder, one: _Report, other: _Report) -> _Report:
    if one.error or other.error:
        return one if one.error else other
    try:
        return _Report(joined_summary(encoder, one.summary, other.summary), one.rows + other.rows)
    except DataError as error:
        return _Report(error=error)
