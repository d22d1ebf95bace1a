"""The one pass over the user's query: check and summarize the rows, and deal them to the workers.

The rows go, still unencoded, through a single shuffle, and the summaries go to extra partitions of the same shuffle.
Its files are the truth from which the shards are filled, and Spark rebuilds them when an executor is lost.
"""

from __future__ import annotations

import math
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark import RDD
from pyspark.sql import DataFrame

from sparktrain.data.encoder import Block, Encoder, Summary
from sparktrain.data.labels import ClassLabels
from sparktrain.data.splitting import Dealer, HoldOut
from sparktrain.errors import DataError
from sparktrain.spark import frames, jvm, tasks

_BYTES_FOR_EACH_WORKER = 2**20
_MOST_BYTES_AT_ONCE = 32 * 2**20
_SLOTS_FOR_EACH_SUMMARY_PARTITION = 16


class Parcel(NamedTuple):
    """Rows for one worker. Sorting by ``key`` restores their order, however the shuffle delivers them."""

    split: str
    key: tuple[int, int, int]
    block: Block


@dataclass(frozen=True, eq=False)
class _Report:
    """A bad value comes back as ``error`` and is not raised on the executor, where Spark would retry and bury it."""

    summary: Summary | None = None
    rows: Counter[int] = field(default_factory=Counter)  # By shard.
    error: DataError | None = None


@dataclass(frozen=True, kw_only=True)
class _Packer:
    encoder: Encoder
    split: str
    workers: int | None  # None keeps each partition as one shard.
    held_out: float
    first_shard: int  # The shuffle's partitions before this one take the reports.
    seed: int

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[list[bytes]]:
        partition = tasks.task_context().partitionId()
        # Nothing is sent back until the input is read. With both directions of the socket full, TCP can deadlock.
        with tempfile.TemporaryFile(dir=tasks.local_folder(partition)) as spool, tasks.task_threads():
            summary, rows, sizes = None, Counter[int](), []
            try:
                for shard, parcel, more in self._parcels(batches, partition):
                    sizes.append((shard, spool.write(pickle.dumps(parcel, pickle.HIGHEST_PROTOCOL))))
                    rows[shard] += len(parcel.block)
                    summary = _joined_summary(self.encoder, summary, more)
                report = _Report(summary, rows)
            except DataError as error:
                report, sizes = _Report(error=error if self.split == "train" else in_validation(error)), []
            yield [jvm.address(partition % self.first_shard), pickle.dumps(report)]
            spool.seek(0)
            for shard, size in sizes:
                yield [jvm.address(self.first_shard + shard), spool.read(size)]

    def _parcels(
        self, batches: Iterator[pa.RecordBatch], partition: int
    ) -> Iterator[tuple[int, Parcel, Summary | None]]:
        workers = self.workers or 1
        dealers = {split: Dealer(workers, seed=self.seed, partition=partition) for split in ("train", "validation")}
        hold_out = HoldOut(self.held_out, seed=self.seed, partition=partition)
        size = min(max(workers, 4) * _BYTES_FOR_EACH_WORKER, _MOST_BYTES_AT_ONCE)
        for number, batch in enumerate(_regrouped(batches, size)):
            block = self.encoder.read(batch)
            splits = {self.split: block}
            if self.held_out:
                held = hold_out.pick(block.labels if isinstance(self.encoder.labels, ClassLabels) else None, len(block))
                splits = {"train": block.take(np.flatnonzero(~held)), "validation": block.take(np.flatnonzero(held))}
            for split, rows in splits.items():
                summary = self.encoder.summarize(rows) if split == "train" and len(rows) else None
                for shard, chosen in dealers[split].deal(len(rows)):
                    parcel = Parcel(split, (partition, number, shard), rows.take(chosen))
                    yield partition if self.workers is None else shard, parcel, summary
                    summary = None


class Ingested:
    """The rows of a fit, dealt to ``shards`` shards. No job runs until ``summary`` is asked for."""

    def __init__(
        self, encoder: Encoder, frame: DataFrame, validation: DataFrame | float | None, workers: int | None, seed: int
    ) -> None:
        context = frame.sparkSession.sparkContext
        self._encoder = encoder
        self._first_shard = math.ceil(context.defaultParallelism / _SLOTS_FOR_EACH_SUMMARY_PARTITION)
        held_out = validation if isinstance(validation, float) else 0.0
        packer = _Packer(
            encoder=encoder, split="train", workers=workers, held_out=held_out, first_shard=self._first_shard, seed=seed
        )
        records = frames.map_to_bytes(frame, encoder.columns, packer)
        self.shards = workers or max(records.getNumPartitions(), 1)
        if isinstance(validation, DataFrame):
            encoder = encoder.for_columns(validation.columns)
            packer = replace(packer, encoder=encoder, split="validation", workers=self.shards)
            records = records.union(frames.map_to_bytes(validation, encoder.columns, packer))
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


def in_validation(error: DataError) -> DataError:
    return DataError(f"In the validation rows: {error}")


def _merged(encoder: Encoder, one: _Report, other: _Report) -> _Report:
    if one.error or other.error:
        return one if one.error else other
    try:
        return _Report(_joined_summary(encoder, one.summary, other.summary), one.rows + other.rows)
    except DataError as error:
        return _Report(error=error)


def _joined_summary(encoder: Encoder, one: Summary | None, other: Summary | None) -> Summary | None:
    return encoder.merge(one, other) if one and other else one or other


def _regrouped(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """The same rows, in batches of about ``size`` bytes."""
    waiting: list[pa.RecordBatch] = []
    held = 0.0
    for batch in batches:
        row_size = max(batch.nbytes / batch.num_rows, 16)
        step = max(int(size / row_size), 1)
        for start in range(0, batch.num_rows, step):
            waiting.append(batch.slice(start, step))
            held += waiting[-1].num_rows * row_size
            if held >= size / 2:
                yield _joined(waiting)
                waiting, held = [], 0
    if waiting:
        yield _joined(waiting)


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.Table.from_batches(batches).combine_chunks().to_batches()[0]
