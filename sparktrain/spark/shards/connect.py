"""Shards under Spark Connect, made with DataFrames alone."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from itertools import chain
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain.data.encoding.encoder import Encoder
from sparktrain.spark import frames
from sparktrain.spark.session import value_rows
from sparktrain.spark.shards.base import Shards
from sparktrain.spark.shards.executor_files import Files, Handle, Outcome, ShardTask
from sparktrain.spark.shards.ingest import Ingested, Pack, Report, Step, stepped
from sparktrain.spark.shards.merge_tree import Tree

R = TypeVar("R")
Batches = Iterable[pa.RecordBatch]
_ADDRESSED = "address int, record binary"


class CachedRows(Ingested[DataFrame]):
    """A DataFrame's shuffle lasts for only one query, so the packed rows are kept in Spark's cache."""

    _kept: tuple[DataFrame, ...] = ()

    def _packed(self, frame: DataFrame, encoder: Encoder, pack: Pack) -> DataFrame:
        packed = frames.map_batches(frame, encoder.columns, partial(_addressed, pack), _ADDRESSED).persist()
        self._kept += (packed,)
        return packed

    def _deal(self, merge: Callable[[Report, Report], Report]) -> Report:
        def reports(packed: DataFrame) -> Report:
            own = packed.where(F.col("address") < self._first_shard).select("record")
            return self.cluster.fold(own, merge, Report())

        report = reports(self._records(self._frame, self._chunker))
        self.shards = self._chunker.workers or max(report.rows, default=0) + 1
        validation = None if report.error else self._validation_records()
        return report if validation is None else merge(report, reports(validation))

    def _add_picks(self, tally: Step, ranges: int, pick: Step) -> None:
        tallies = _sent(self._kept[0].where(F.col("address") >= self._first_shard), tally)
        self._kept += (_sent(value_rows.dealt(tallies, F.col("address"), ranges), pick).persist(),)

    def _report(self, step: Step, merge: Callable[[Report, Report], Report]) -> Report:
        return self.cluster.fold(_sent(self.chunks(self.shards), step).select("record"), merge, Report())

    def chunks(self, workers: int) -> DataFrame:
        rows = reduce(lambda one, other: one.union(other), self._kept).where(F.col("address") >= self._first_shard)
        worker = (F.col("address") - self._first_shard) % workers
        return value_rows.dealt(rows.select(worker.alias("source"), "record"), F.col("source"), workers)

    def close(self) -> None:
        for frame in self._kept:
            frame.unpersist(blocking=True)


def _sent(records: DataFrame, step: Step) -> DataFrame:
    return frames.map_batches(records, ["record"], partial(_addressed, partial(_stepped, step)), _ADDRESSED)


def _stepped(step: Step, batches: frames.Batches) -> Iterator[bytes]:
    return stepped(step, (record.as_buffer() for batch in batches for record in batch["record"]))


def _addressed(pack: Pack, batches: frames.Batches) -> Iterator[pa.RecordBatch]:
    records = pack(batches)
    for address, record in zip(records, records, strict=True):
        columns = pa.array(struct.unpack("!q", address), pa.int32()), pa.array([record], pa.binary())
        yield pa.record_batch(list(columns), ["address", "record"])


class FrameShards(Shards):
    def _handles_of(self, chunks: DataFrame) -> DataFrame:
        return chunks.mapInArrow(partial(_for_its_worker, partial(_fill, self._files)), value_rows.SCHEMA).persist()

    def _read_handles(self) -> list[Handle]:
        found = value_rows.values(self._handles.collect())
        nothing = Handle("", self._files.no_contents())
        return [found.get(worker, nothing) for worker in range(len(self._files.expected_rows))]

    def _run(self, task: ShardTask[R], workers: list[int], merge: Callable[..., Outcome[R]], tree: Tree) -> Outcome[R]:
        source = self._chunks.where(F.col("source").isin(workers)) if task.has_chunks else self._handles
        outcomes = source.mapInArrow(partial(_for_its_worker, task), value_rows.SCHEMA)
        return reduce(merge, value_rows.merged(outcomes, merge, tree.widths(len(workers))))


def _fill(files: Files, worker: int, chunks: Iterable[bytes]) -> Handle:
    return files.fill(worker, chunks)[0]


def _for_its_worker(function: Callable[[int, Iterable[bytes]], object], batches: Batches) -> Iterator[pa.RecordBatch]:
    """Run ``function`` on the one worker whose records this partition holds, if it holds any."""
    filled = (batch for batch in batches if batch.num_rows)
    if (first := next(filled, None)) is not None:
        worker = first["source"][0].as_py()
        records = (record.as_buffer() for batch in chain([first], filled) for record in batch["record"])
        yield from value_rows.of_value(worker, function(worker, records))
