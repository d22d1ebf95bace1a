"""Training on one machine's threads and GPUs."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from threadpoolctl import threadpool_limits

from sparktrain import checks
from sparktrain.api.fit import Fitting
from sparktrain.api.fitted_model import FittedModel
from sparktrain.checks import Auto
from sparktrain.data.encoding.local_tables import local_table
from sparktrain.data.encoding.schema import ColumnOptions, require_like_training
from sparktrain.data.shards.chunks import (
    Chunk,
    Chunker,
    Contents,
    joined_summary,
    open_shards,
    tallies_of,
    training_summary,
    write_shards,
)
from sparktrain.data.shards.hold_out import HoldOut, Picks
from sparktrain.errors import DataError
from sparktrain.models.base import Model
from sparktrain.optim.sgd import SGD
from sparktrain.parallel.exchange import ThreadExchange
from sparktrain.parallel.shared_updates import SharedUpdates, SharedUpdateTrainer
from sparktrain.parallel.trainer import Trainer
from sparktrain.training.options import TrainingOptions
from sparktrain.training.worker import Replica


@dataclass(kw_only=True)
class ParallelWrapper(TrainingOptions):
    """Trains replicas on threads, with no Spark or Java. Given the same shards and seed, it gives Spark's model.

    It has ``ParameterAveragingTrainingMaster``'s options but for ``exchange`` and ``aggregation_depth``, and these.

    Args:
        num_workers: By default one for each GPU that the model would use, or else for each core.
        threads_per_worker: BLAS and torch threads for each replica. By default the cores are shared out.
        training_mode: ``"averaging"``, or ``"shared_gradients"`` for ``SharedUpdateTrainer``.
        threshold: With shared gradients, the size of each entry that is sent.
        trainer: Your own subclass of ``Trainer``, or a function of the replica and the id that makes one.

    Attributes:
        trainers: Those of the fit that is running, or of the last one.
    """

    threads_per_worker: int | Auto = "auto"
    training_mode: str = "averaging"
    threshold: float = 1e-3
    trainer: Callable[[Replica, str], Trainer] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.threads_per_worker = checks.whole_number("threads_per_worker", self.threads_per_worker, auto=True)
        self.threshold = checks.number("threshold", self.threshold, "(0, inf)")
        checks.one_of("training_mode", self.training_mode, ["averaging", "shared_gradients"])
        if self.trainer is not None and not callable(self.trainer):
            raise TypeError(f"trainer must be a subclass of st.Trainer, but it is {self.trainer!r:.80}.")
        if self.training_mode == "shared_gradients" and not (
            self.trainer is None and checks.is_auto(self.outer_optimizer)
        ):
            raise ValueError(
                'training_mode="shared_gradients" has its own trainer and no outer_optimizer. Leave both out.'
            )
        self.trainers: list[Trainer] = []
        self._stop = threading.Event()

    def stop_fit(self) -> None:
        """From any thread, end the running fit once all trainers have taken equal steps. It returns their average."""
        self._stop.set()

    def fit(
        self,
        model: Model | FittedModel,
        data: Any,
        *,
        features: Any = None,
        label: Any = "label",
        validation: Any = None,
        epochs: int | Auto = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
        **columns: Any,
    ) -> FittedModel:
        """Train ``model``. The other arguments are those of ``ParameterAveragingTrainingMaster.fit``.

        Args:
            data: A pandas or Arrow table, a dict of arrays, or a pair of features and labels. A list of tables is
                taken as a DataFrame's partitions.
        """
        options, chosen = replace(self), ColumnOptions(features=features, label=label, **columns)
        if checkpoint_dir is not None and options.training_mode == "shared_gradients":
            raise ValueError(
                'With training_mode="shared_gradients", each trainer has a state of its own, which a checkpoint '
                'cannot hold. Leave checkpoint_dir out, or use "averaging".'
            )
        if options.training_mode == "shared_gradients":
            options.outer_optimizer = SGD(learning_rate=1.0)
        fitting = Fitting(
            options, model, chosen, validation=validation, epochs=epochs, checkpoint_dir=checkpoint_dir, resume=resume
        )
        self._stop.clear()
        parts = data if isinstance(data, list) and data else [data]
        tables = [local_table("The training data", part, fitting.columns.named_columns()) for part in parts]
        if len(kinds := {str(table.schema.types) for table in tables if len(table)}) > 1:
            raise DataError(f"The tables' columns differ in type: {' and '.join(kinds)}. Convert them to the same.")
        if not any(map(len, tables)):
            raise DataError("The training data is empty. Check the filters and joins that made it.")
        fitting.plan_encoder(next(table for table in tables if len(table)).schema, "UTC")
        if not isinstance(validation := fitting.validation, float | None):
            validation = local_table("validation, unless it is a fraction,", validation, fitting.encoder.columns)
        with fitting.journal.stats.timed("fit"), tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
            contents = options._fill(fitting, tables, validation, Path(folder))
            job = fitting.make_job(contents)
            shards = [open_shards(Path(folder, str(worker))) for worker in range(len(contents))]
            active = sum(len(each["train"]) > 0 for each in shards)
            threads = max(1, _cores() // active) if options.threads_per_worker == "auto" else options.threads_per_worker
            exchange = ThreadExchange(job, shards, options._trainer_factory(active), self._stop)
            with threadpool_limits(threads, "blas"), job.model.limit_threads(threads), closing(exchange):
                self.trainers = exchange.trainers
                fitting.train(exchange)
        return fitting.fitted()

    def _fill(self, fitting: Fitting, tables: list[pa.Table], validation: Any, folder: Path) -> list[Contents]:
        """Write each worker's shards."""
        timed, encoder = fitting.journal.stats.timed, fitting.encoder
        chunker = fitting.chunker(fitting.model.local_gpus or _cores())
        shards, hold_out = chunker.workers or len(tables), chunker.hold_out
        sources = [(chunker, table, "the training data") for table in tables]
        if isinstance(validation, pa.Table):
            for_validation = encoder.for_columns(validation.column_names)
            chunker = replace(chunker, encoder=for_validation, split="validation", workers=shards)
            sources.append((chunker, validation, "the validation data"))
        with timed("ingest"):
            chunks: list[Chunk] = []
            summary = None
            for partition, (chunker, table, name) in enumerate(sources):
                for chunk, more in chunker.chunks(_batches(chunker, table, name), partition):
                    chunks.append(chunk)
                    summary = joined_summary(encoder, summary, more)
            records: list[Chunk | Picks] = [*chunks, *(_picks(hold_out, chunks) if hold_out else ())]
            for shard in range(shards) if hold_out else ():
                own = (each for each in records if each.shard == shard)
                summary = joined_summary(encoder, summary, training_summary(encoder, own, folder))
            assert summary is not None
            fitting.fit_encoder(summary)
        workers = fitting.workers(shards, summary.rows)

        def fill(worker: int) -> Contents:
            own = (each for each in records if each.shard % workers == worker)
            return write_shards(folder / str(worker), fitting.encoder, own)

        with timed("fill_shards"), ThreadPoolExecutor(_cores()) as pool:
            return list(pool.map(fill, range(workers)))

    def _trainer_factory(self, trainers: int) -> Callable[[Replica, str], Trainer]:
        if self.training_mode == "shared_gradients":
            return partial(SharedUpdateTrainer, updates=SharedUpdates(trainers, self.threshold))
        return self.trainer or Trainer


def _picks(hold_out: HoldOut, chunks: list[Chunk]) -> Iterator[Picks]:
    return hold_out.picks(tally for _, tally in tallies_of(hold_out, 1, chunks))


def _batches(chunker: Chunker, table: pa.Table, name: str) -> Sequence[pa.RecordBatch]:
    if not len(table):
        return []
    require_like_training(chunker.encoder, table.schema, name, labelled=True)
    return table.select(chunker.encoder.columns).to_batches()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
