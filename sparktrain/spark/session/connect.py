"""A Spark Connect session, which has no RDDs and no broadcasts. Values travel inside the tasks' functions."""

from __future__ import annotations

import math
import pickle
import re
import struct
import tempfile
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial, reduce
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain.errors import TrainingError
from sparktrain.spark import frames, tasks
from sparktrain.spark.session import value_rows
from sparktrain.spark.session.cluster import Cluster, Shared
from sparktrain.spark.session.connect_heap import LARGEST_SHARED_BYTES
from sparktrain.spark.shards.base import Shards
from sparktrain.spark.shards.executor_files import Files, Handle, Outcome, ShardTask
from sparktrain.spark.shards.ingest import Ingested, Pack, Report, Step, stepped
from sparktrain.spark.shards.merge_tree import Tree

R = TypeVar("R")
Batches = Iterable[pa.RecordBatch]
_ADDRESSED = "address int, record binary"

_packages: set[tuple[str, str]] = set()  # By session.


class _Cached(Ingested):
    """A DataFrame's shuffle lasts for only one query, so the packed rows are kept in Spark's cache."""

    _kept: tuple[DataFrame, ...] = ()

    def _as_frame(self, frame: DataFrame, names: list[str], pack: Pack) -> DataFrame:
        packed = frames.map_batches(frame, names, partial(_addressed, pack), _ADDRESSED).persist()
        self._kept += (packed,)
        return packed

    def _deal(self, merge: Callable[[Report, Report], Report]) -> Report:
        def reports(packed: Any) -> Report:
            own = packed.where(F.col("address") < self._first_shard).select("record")
            return self.cluster.fold(own, merge, Report())

        report = reports(self._packed("train"))
        self.shards = self._chunker.workers or max(report.rows, default=0) + 1
        validation = None if report.error else self._packed("validation")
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


def _stepped(step: Step, batches: frames.Batches) -> Iterator[list[bytes]]:
    return stepped(step, (record.as_buffer() for batch in batches for record in batch["record"]))


def _addressed(pack: Pack, batches: frames.Batches) -> Iterator[pa.RecordBatch]:
    for address, record in pack(batches):
        columns = pa.array(struct.unpack("!q", address), pa.int32()), pa.array([record], pa.binary())
        yield pa.record_batch(list(columns), ["address", "record"])


class _FrameShards(Shards):
    def _handles_of(self, chunks: DataFrame) -> DataFrame:
        return chunks.mapInArrow(partial(_for_its_worker, partial(_fill, self._files)), value_rows.SCHEMA).persist()

    def _read_handles(self) -> list[Handle]:
        found = value_rows.values(self._handles.collect())
        nothing = Handle("", self._files.no_contents())
        return [found.get(worker, nothing) for worker in range(len(self._files.expected_rows))]

    def _run(self, visit: ShardTask[R], workers: list[int], merge: Callable[..., Outcome[R]], tree: Tree) -> Outcome[R]:
        source = self._chunks.where(F.col("source").isin(workers)) if visit.has_chunks else self._handles
        outcomes = source.mapInArrow(partial(_for_its_worker, visit), value_rows.SCHEMA)
        return reduce(merge, value_rows.merged(outcomes, merge, tree.widths(len(workers))))


def _fill(files: Files, worker: int, chunks: Iterable[bytes]) -> Handle:
    return files.fill(worker, chunks)[0]


def _for_its_worker(function: Callable[[int, Iterable[bytes]], Any], batches: Batches) -> Iterator[pa.RecordBatch]:
    """Run ``function`` on the one worker whose records this partition holds, if it holds any."""
    filled = (batch for batch in batches if batch.num_rows)
    if (first := next(filled, None)) is not None:
        worker = first["source"][0].as_py()
        records = (record.as_buffer() for batch in chain([first], filled) for record in batch["record"])
        yield from value_rows.of_value(worker, function(worker, records))


class ConnectCluster(Cluster):
    ingested, shards = _Cached, _FrameShards
    how_to_ship = "ship its .py or .zip file with spark.addArtifacts(path, pyfile=True)."

    @cached_property
    def slots(self) -> int:
        last = self.session.range(2**16).where(F.col("id") == 2**16 - 1)
        return last.select(F.spark_partition_id()).collect()[0][0] + 1

    @property
    def driver_limits(self) -> tuple[float, float]:
        setting = "1g"
        with suppress(Exception):  # A managed server may hide it.
            setting = self.session.conf.get("spark.driver.maxResultSize", setting)
        number, unit = re.findall(r"(\d+)\s*([kmgt]?)", setting.lower())[0]
        return int(number) * 1024 ** ("kmgt".index(unit) + 1 if unit else 0) or math.inf, math.inf

    def add_package(self, name: str, archive: bytes) -> None:
        if (key := (self.session.client._session_id, name)) not in _packages:
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, name).write_bytes(archive)
                self.session.addArtifacts(str(Path(scratch, name)), pyfile=True)
            _packages.add(key)

    def share(self, value: R) -> Shared[R]:
        if (size := len(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))) > LARGEST_SHARED_BYTES:
            raise TrainingError(
                f"The model and its optimizer's state take {size / 2**20:,.0f} MB, but Spark Connect sends at most "
                f"{LARGEST_SHARED_BYTES // 2**20} MB to a task. Set average_optimizer_state=False, or use a smaller "
                "model or a classic session."
            )
        shared: Any = types.SimpleNamespace(value=value, destroy=tuple)  # Of no class that needs sparktrain.
        return shared

    def run_tasks(self, function: Callable[[], R], tasks: int) -> list[R]:
        def run(batches: Batches) -> Iterator[pa.RecordBatch]:  # Nested, so that it travels by value.
            list(batches)
            yield pa.record_batch({"record": [pickle.dumps(function())]})

        rows = self.session.range(tasks, numPartitions=tasks).mapInArrow(run, "record binary").collect()
        return [pickle.loads(row.record) for row in rows]

    def fold(self, records: DataFrame, merge: Callable[[R, R], R], empty: R) -> R:
        widths = [] if self.slots <= 16 else [math.isqrt(self.slots)]
        values = records.mapInArrow(partial(_as_pieces, merge), value_rows.SCHEMA)
        return reduce(merge, value_rows.merged(values, merge, widths), empty)

    @contextmanager
    def own_jobs(self, run_id: str) -> Iterator[None]:
        self.session.addTag(tag := f"sparktrain-{run_id}")
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            with suppress(Exception):
                self.session.interruptTag(tag)
            raise
        finally:
            self.session.removeTag(tag)


def _as_pieces(merge: Callable[[R, R], R], batches: Batches) -> Iterator[pa.RecordBatch]:
    if found := [pickle.loads(record) for batch in batches for record in batch["record"].to_pylist()]:
        yield from value_rows.of_value(tasks.task_context().partitionId(), reduce(merge, found))
