"""One machine's side of a fit: it turns local tables into shards in a temporary folder."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import reduce
from itertools import starmap
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from threadpoolctl import threadpool_limits

from sparktrain.algorithms.averaging.algorithm import Averaging
from sparktrain.checks import Auto
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.local_tables import local_table
from sparktrain.data.encoding.schema import require_like_training
from sparktrain.data.shards import chunks
from sparktrain.data.shards.chunks import Chunk, Chunker, Contents
from sparktrain.data.shards.hold_out import Findings, HoldOut
from sparktrain.data.shards.scratch import PLAIN
from sparktrain.data.shards.shard import Shard
from sparktrain.errors import DataError
from sparktrain.kernels import library
from sparktrain.models.base import Model
from sparktrain.parallel.exchange import ThreadExchange
from sparktrain.parallel.trainer import Trainer
from sparktrain.spark import shortages
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.worker import Job, Replica

R = TypeVar("R")


class ThreadBackend:
    """Runs a fit's workers on threads. A list of tables is taken as a DataFrame's partitions."""

    time_zone = "UTC"

    def __init__(self, data: object) -> None:
        self._data, self._cleanup = data if isinstance(data, list) and data else [data], ExitStack()
        self._validation: pa.Table | None = None
        self._chunks: list[Chunk] = []

    def schema(self, columns: Sequence[str] | None) -> pa.Schema:
        self._tables = [local_table("The training data", part, columns) for part in self._data]
        if len(kinds := {str(table.schema.types) for table in self._tables if len(table)}) > 1:
            raise DataError(f"The tables' columns differ in type: {' and '.join(kinds)}. Convert them to the same.")
        if not kinds:
            raise DataError("The training data is empty. Check the filters and joins that made it.")
        return next(table for table in self._tables if len(table)).schema

    def add_validation(self, encoder: Encoder, table: object) -> None:
        self._validation = local_table("validation, unless it is a fraction,", table, encoder.columns)

    @contextmanager
    def running(self, run_id: str, stats: SparkTrainingStats) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder, self._cleanup:
            self._folder = Path(folder)
            yield

    def prepare_workers(
        self, model: Model, users_objects: Mapping[str, object], kernels: str
    ) -> tuple[int, str | None]:
        self._cleanup.enter_context(library.using(kernels != "numpy"))
        self._slots = model.local_gpus or _cores()
        return self._slots, None if kernels == "numpy" else library.obstacle(waits=kernels == "numba")

    def ingest(self, chunker: Chunker) -> tuple[Findings, int]:
        encoder, shards = chunker.encoder, chunker.workers or len(self._tables)
        sources = [(chunker, table, "the training data") for table in self._tables]
        if self._validation is not None:
            for_validation = encoder.for_columns(self._validation.column_names)
            own = replace(chunker, encoder=for_validation, split="validation", workers=shards)
            sources.append((own, self._validation, "the validation data"))
        self._encoder, found = encoder, Findings()
        for partition, (source, table, name) in enumerate(sources):
            own_findings = Findings()
            for chunk, so_far in source.chunks(_batches(source, table, name), partition):
                self._chunks.append(chunk)
                own_findings = so_far
            found = found.merge(own_findings, encoder)
        return found, shards

    def scan(self, hold_out: HoldOut | None) -> Findings:
        return chunks.scan(self._encoder, hold_out, self._chunks)

    def workers_for(self, rows: int) -> int:
        return self._slots

    def check_model(self, model: Model) -> None:
        """Check nothing, as threads can run whatever this process can."""

    def fill(self, encoder: Encoder, hold_out: HoldOut | None, workers: int) -> list[Contents]:
        def write(worker: int) -> Contents:
            own = (chunk for chunk in self._chunks if chunk.shard % workers == worker)
            with shortages.writing_to(self._folder, "TMPDIR", "Free some space, or set TMPDIR to a larger disk."):
                return chunks.write_shards(self._folder / str(worker), encoder, hold_out, own, PLAIN)

        with ThreadPoolExecutor(_cores()) as pool:
            futures = [pool.submit(copy_context().run, write, worker) for worker in range(workers)]
            contents = [future.result() for future in futures]
        self._chunks = []
        self._shards = [chunks.open_shards(self._folder / str(worker), PLAIN) for worker in range(workers)]
        return contents

    def aggregate(self, task: Callable[[int, Mapping[str, Shard]], R], merge: Callable[[R, R], R], empty: R) -> R:
        return reduce(merge, starmap(task, enumerate(self._shards)), empty)

    @property
    def active_workers(self) -> int:
        return sum(len(splits["train"]) > 0 for splits in self._shards)

    def exchange(
        self,
        job: Job,
        algorithm: Averaging,
        make_trainer: Callable[[Replica, str], Trainer],
        threads_per_worker: int | Auto,
        stop: threading.Event,
    ) -> ThreadExchange:
        threads = max(1, _cores() // self.active_workers) if threads_per_worker == "auto" else threads_per_worker
        exchange = ThreadExchange(job, algorithm, self._shards, make_trainer, stop)
        self._cleanup.enter_context(threadpool_limits(threads, "blas"))
        self._cleanup.enter_context(job.model.limit_threads(threads))
        return self._cleanup.enter_context(closing(exchange))


def _batches(chunker: Chunker, table: pa.Table, name: str) -> Sequence[pa.RecordBatch]:
    if not len(table):
        return []
    require_like_training(chunker.encoder, table.schema, name, labelled=True)
    return table.select(chunker.columns).to_batches()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
