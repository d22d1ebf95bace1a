"""The one pass over the user's query: check and summarize the rows, and distribute them to the workers.

The rows leave it still unencoded, each chunk addressed to its shard, and the summaries go to addresses of their own.
What Spark keeps of them is the truth from which the shards are filled, and it rebuilds that when an executor is lost.
Where other rows must be held out than the pass presumed, a later job summarizes the chunks again.
"""

from __future__ import annotations

import math
import pickle
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame

from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.shards.chunks import Chunker, scan
from sparktrain.data.shards.hold_out import Findings, HoldOut
from sparktrain.data.shards.scratch import Cipher
from sparktrain.errors import DataError
from sparktrain.kernels import library
from sparktrain.spark import frames, tasks
from sparktrain.spark.session.cluster import Cluster, Refuse
from sparktrain.spark.shards import ordering

Pack = Callable[[Iterator[pa.RecordBatch]], Iterator[bytes]]
Records = TypeVar("Records")  # An RDD or a DataFrame.
_SLOTS_FOR_EACH_SUMMARY_PARTITION = 16


@dataclass(frozen=True, eq=False)
class IngestReport:
    """What was found in some rows, or the error that they caused.

    A bad value comes back as ``error`` and is not raised on the executor, where Spark would retry and bury it.
    """

    found: Findings = field(default_factory=Findings)
    rows: Counter[int] = field(default_factory=Counter)  # By shard.
    error: DataError | None = None


Merge = Callable[[IngestReport, IngestReport], IngestReport]


def _pack(
    chunker: Chunker,
    first_shard: int,
    is_compiled: bool,
    cipher: Cipher,
    refuse: Refuse,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[bytes]:
    """Yield a partition's chunks and then its report, each after its address.

    The addresses before ``first_shard`` take the reports.
    """
    partition = tasks.task_context().partitionId()

    def records() -> Iterator[bytes]:
        found, rows = Findings(), Counter[int]()
        try:
            for chunk, so_far in chunker.chunks(batches, partition):
                yield frames.address(first_shard + chunk.shard)
                yield pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL)
                rows[chunk.shard] += len(chunk.block)
                found = so_far
            report = IngestReport(found, rows)
        except DataError as error:
            refuse(error)
            report = IngestReport(error=error)
        yield frames.address(partition % first_shard)
        yield pickle.dumps(report)

    with tasks.task_threads(), library.using(is_compiled):
        yield from tasks.spooled(records(), cipher)


def _scanned(encoder: Encoder, hold_out: HoldOut | None, is_compiled: bool, records: Iterable[bytes]) -> IngestReport:
    try:
        with tasks.task_threads(), library.using(is_compiled):
            return IngestReport(scan(encoder, hold_out, map(pickle.loads, records)))
    except DataError as error:
        return IngestReport(error=error)


class Ingested(ABC, Generic[Records]):
    """The rows of a fit, divided among ``shards`` shards. No job runs until ``read`` is called."""

    shards: int
    _refuse: Refuse

    def __init__(
        self,
        cluster: Cluster,
        chunker: Chunker,
        frame: DataFrame,
        validation: DataFrame | None,
        *,
        keeps_order: bool,
        is_compiled: bool,
    ) -> None:
        self.cluster, self._frame, self._validation, self._keeps_order = cluster, frame, validation, keeps_order
        self._chunker, self.is_compiled, self.cipher = chunker, is_compiled, cluster.new_cipher()
        self._first_shard = math.ceil(cluster.slots / _SLOTS_FOR_EACH_SUMMARY_PARTITION)

    def _validation_records(self) -> Records | None:
        """Return the validation frame's records, if there is one. ``shards`` must be known."""
        if (frame := self._validation) is None:
            return None
        encoder = self._chunker.encoder.for_columns(frames.arrow_schema(frame).names)
        return self._records(frame, replace(self._chunker, encoder=encoder, split="validation", workers=self.shards))

    def _records(self, frame: DataFrame, chunker: Chunker) -> Records:
        """Return a frame's records, which alternate between an address and what goes there."""
        ordered = ordering.in_repeatable_order(self.cluster, frame, chunker.columns, keeps_order=self._keeps_order)
        pack = partial(_pack, chunker, self._first_shard, self.is_compiled, self.cipher, self._refuse)
        return self._packed(ordered, chunker, pack)

    @abstractmethod
    def _packed(self, frame: DataFrame, chunker: Chunker, pack: Pack) -> Records: ...

    @abstractmethod
    def _run_query(self, merge: Merge) -> IngestReport:
        """Run the query, and set ``shards``."""

    @abstractmethod
    def _report(self, report_of: Callable[[Iterable[bytes]], IngestReport], merge: Merge) -> IngestReport:
        """Merge what ``report_of`` gives for each partition of pickled chunks."""

    @abstractmethod
    def chunks(self, workers: int) -> Records:
        """Return a partition of pickled chunks for each worker. With fewer workers, each takes several shards."""

    @abstractmethod
    def close(self) -> None: ...

    def read(self) -> Findings:
        """Run the query, and return what it found."""
        with self.cluster.failing_fast() as self._refuse:
            report = self._run_query(partial(_merged, self._chunker.encoder))
        if report.error is not None:
            raise report.error
        if not (report.found.summary or report.found.bins):
            raise DataError("The training frame is empty. Check the filters and joins that made it.")
        self._rows = [report.rows[shard] for shard in range(self.shards)]
        return report.found

    def scan(self, hold_out: HoldOut | None) -> Findings:
        """Pass over the chunks again, under that hold-out."""
        encoder = self._chunker.encoder
        report = self._report(partial(_scanned, encoder, hold_out, self.is_compiled), partial(_merged, encoder))
        if report.error is not None:
            raise report.error
        return report.found

    def rows(self, workers: int) -> list[int]:
        """How many rows each worker's ``chunks`` hold."""
        return [sum(self._rows[worker::workers]) for worker in range(workers)]


def _merged(encoder: Encoder, one: IngestReport, other: IngestReport) -> IngestReport:
    if one.error or other.error:
        return one if one.error else other
    try:
        return IngestReport(one.found.merge(other.found, encoder), one.rows + other.rows)
    except DataError as error:
        return IngestReport(error=error)
