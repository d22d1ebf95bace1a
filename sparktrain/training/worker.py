"""One worker's part of a round, and of a validation."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import SupportsFloat

import numpy as np

from sparktrain.data.batch import matrix_of
from sparktrain.data.dataset import DataSet, MultiDataSet, Rows
from sparktrain.data.encoding.preprocessing import PACKED, Preprocessed
from sparktrain.data.heads.base import Head
from sparktrain.data.loader import MinibatchReader, QueryLoader, ShardLoader
from sparktrain.data.shards.shard import Shard
from sparktrain.models.base import Model, Network
from sparktrain.models.signature import Signature
from sparktrain.optim.base import Optimizer
from sparktrain.optim.rows import RowAdaGrad
from sparktrain.randomness import generator
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.observers.hooks import TrainingHook
from sparktrain.training.observers.listeners import TrainingListener, WorkerContext
from sparktrain.training.observers.stats import COMPUTE, SparkTrainingStats
from sparktrain.training.observers.stats_storage import StatsStorage
from sparktrain.training.own_metrics import OwnMetrics
from sparktrain.training.result import ParameterAveragingTrainingResult
from sparktrain.training.schedule import Round, Schedule
from sparktrain.training.state import State
from sparktrain.training.tables import Tables, WorkerTables

AroundUpdate = Callable[[Network], AbstractContextManager[object]]
_MOST_UNREAD_LOSSES = 256


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """What stays the same throughout a fit, and so travels to the workers once."""

    run_id: str
    model: Model
    signature: Signature
    labels: Mapping[str, Head]
    schedule: Schedule
    optimizer: Optimizer | None  # Without one, the algorithm gives each replica its updater.
    sends_optimizer_state: bool
    row_optimizer: RowAdaGrad | None = None
    hooks: Sequence[TrainingHook] = ()
    listeners: Sequence[TrainingListener] = ()
    metrics: OwnMetrics = field(default_factory=dict)
    augmenter: Preprocessed | None = None  # The shards then hold raw training rows.
    staged: dict[tuple[int, int | None], Shard] = field(default_factory=dict)  # This process's, by worker and GPU.
    idle: dict[int | None, Network] = field(default_factory=dict)  # This process's, by GPU.

    def keep_only(self, gpu: int | None) -> None:
        """Spark may give a reused process another GPU, and the earlier one to a process that needs its memory."""
        for key in [key for key in self.staged if key[1] != gpu]:
            del self.staged[key]
        for other in self.idle.keys() - {gpu}:
            del self.idle[other]
        self.model.leave_other_gpus(gpu)

    @contextmanager
    def network(self, gpu: int | None) -> Iterator[Network]:
        """Lend a task this process's network. One that failed, or that changed where no state reaches, is not kept."""
        network = self.idle.pop(gpu, None) or self.model.build(self.signature, gpu=gpu)
        before = network.private_state()
        yield network
        if before is not None and network.private_state() == before:
            self.idle[gpu] = network

    @property
    def loader(self) -> type[ShardLoader | QueryLoader]:
        return ShardLoader if self.signature.head.query is None else QueryLoader

    @property
    def averaged_slots(self) -> int:
        """How many values of the optimizer's state travel with each parameter."""
        return self.optimizer.slots if self.optimizer and self.sends_optimizer_state else 0


class Replica:
    """One worker's copy of the model. A round is ``load``, ``begin``, a ``step`` for each minibatch, and ``finish``."""

    def __init__(self, job: Job, worker: int, gpu: int | None = None, network: Network | None = None) -> None:
        self.job, self.worker, self._gpu = job, worker, gpu
        self.network = network or job.model.build(job.signature, gpu=gpu)
        self._steps_before_state = 0  # Those taken before the optimizer's state began.
        self._rate_scale = 1.0
        self._tables: WorkerTables | None = None
        self._thread: int | None = None  # The one that trains, which need not be the one that ends the round.

    def loader(self, shards: Mapping[str, Shard]) -> MinibatchReader:
        """Hooks expect NumPy arrays, so rows are kept on the network's device only when there are none."""
        train = self.job.staged.get((self.worker, self._gpu)) or (
            shards["train"] if self.job.hooks else self.network.stage(shards["train"])
        )
        if train is not shards["train"]:
            self.job.staged[self.worker, self._gpu] = train
        schedule = self.job.schedule
        return self.job.loader(
            {"train": train},
            steps=schedule.steps_per_epoch,
            shuffle_limit=schedule.shuffle_limit,
            train_ratio=schedule.train_ratio,
            seed=schedule.seed,
            worker=self.worker,
        )

    def follow(self, tables: Tables) -> None:
        """Start each round and each validation from those row tables as they then stand."""
        self._tables = WorkerTables(tables, self.network) if tables.arrays else None

    def load(self, state: State, round: Round) -> None:
        self.network.load(state.values)
        self.set_updater_state(state.updater_state)
        self._steps_before_state = self.job.schedule.steps_before(round) - state.updater_steps
        self._rate_scale = state.rate_scale

    def set_updater_state(self, state: np.ndarray | None) -> None:
        assert self.job.optimizer
        self.updater = self.network.updater(self.job.optimizer, state)

    def begin(self, round: Round) -> None:
        job, self._round, self._records = self.job, round, StatsStorage()
        if self._tables:
            self._tables.catch_up()
        self.hooks, self._listeners = self.network.own_copy((job.hooks, job.listeners))
        self.network.start_round(
            generator(job.schedule.seed, "worker", epoch=round.epoch, round=round.number, worker=self.worker)
        )
        self._context = WorkerContext(
            run_id=job.run_id,
            worker=self.worker,
            epoch=round.epoch,
            round=round.number,
            step=job.schedule.steps_before(round),
            model=self.network,
            router=self._records,
        )
        self._rows, self._loss_sum, self._opening_loss, self._began = 0, 0.0, 0.0, time.time()
        self._unread: list[tuple[int, int, SupportsFloat]] = []  # Each step's number, rows and loss.
        self._diverged: list[tuple[int, int, str]] = []
        self._seconds = dict.fromkeys(COMPUTE, 0.0)
        if round.number == 1:
            for listener in self._listeners:
                listener.on_start(self._context)

    def step(self, minibatch: Rows, etl_seconds: float = 0.0, around_update: AroundUpdate | None = None) -> None:
        """Run the hooks, one optimizer step and the listeners. ``etl_seconds`` is what fetching the rows took."""
        job, network, context, size = self.job, self.network, self._context, len(minibatch)
        if minibatch.position is not None:  # A small shard has no rows at some steps, and skips them.
            context.step = (self._round.epoch - 1) * job.schedule.steps_per_epoch + minibatch.position.step
        if job.augmenter and isinstance(minibatch, MultiDataSet) and PACKED in minibatch.features and size:
            began = time.perf_counter()
            random = generator(job.schedule.seed, "augment", round=context.step, worker=self.worker)
            with job.model.seeded(random):
                minibatch = job.augmenter.augmented(minibatch, random)
            etl_seconds += time.perf_counter() - began
        loss: SupportsFloat = 0.0
        started, self._thread = time.perf_counter(), threading.get_native_id()
        if self.hooks and isinstance(minibatch, DataSet):
            minibatch.features = matrix_of(minibatch.features)
        for hook in self.hooks if size else ():
            hook.pre_update(minibatch, network)
        hooked = computed = time.perf_counter()
        # The commit reports a round that diverges.
        with around_update(network) if around_update else nullcontext(), np.errstate(over="ignore", invalid="ignore"):
            if len(minibatch):  # A hook may have dropped every row.
                loss, gradient = network.loss_and_gradient(minibatch)
                computed = time.perf_counter()
                count = context.step + 1 - self._steps_before_state
                self.updater.step_at(gradient, context.step, job.schedule.total_steps, self._rate_scale, count)
                if self._tables and job.row_optimizer:
                    left = 1 - context.step / job.schedule.total_steps if job.row_optimizer.decays else 1
                    self._tables.step(job.row_optimizer, len(minibatch), self._rate_scale * left)
        self._seconds["update"] += time.perf_counter() - computed
        context.step, context.rows = context.step + 1, size
        self._unread.append((context.step, size, loss))
        if self._listeners or len(self._unread) == _MOST_UNREAD_LOSSES:
            self._read_losses()
        updated = time.perf_counter()
        if size:
            for hook in self.hooks:
                hook.post_update(minibatch, network)
            for listener in self._listeners:
                listener.on_step(context)
        self._seconds["get_data"] += etl_seconds
        self._seconds["gradient"] += computed - hooked
        self._seconds["hooks"] += hooked - started + time.perf_counter() - updated

    def _read_losses(self) -> None:
        """Add up the latest steps' losses. Reading one waits for a GPU, which then idles, so it is done seldom."""
        began = time.perf_counter()
        for step, size, unread in self._unread:
            self._context.loss = loss = float(unread)
            self._opening_loss = self._opening_loss if self._rows else loss
            self._rows, self._loss_sum = self._rows + size, self._loss_sum + loss * size
            if not (self._diverged or math.isfinite(loss)):
                self._diverged = [(step, self.worker, "loss")]
        self._unread.clear()
        self._seconds["gradient"] += time.perf_counter() - began

    def finish(self) -> ParameterAveragingTrainingResult:
        """The round's result. Its arrays may be the live ones, so merge it before the replica trains on."""
        self._read_losses()
        for listener in self._listeners:
            listener.on_round_end(self._context)
        stats, optimizer, values = SparkTrainingStats(), self.job.optimizer, self.network.export()
        for phase, seconds in self._seconds.items():
            stats.add(phase, self._began, seconds, self._round.number, self.worker, self._rows, self._thread)
        state = optimizer.to_mergeable(self.updater.export_state()) if optimizer and self.job.averaged_slots else None
        for name, array in (("parameters", values.parameters), ("optimizer state", state)):
            if not (self._diverged or array is None or np.isfinite(array).all()):
                self._diverged = [(self._context.step, self.worker, name)]
        changes = self._tables.changes(compares_all=bool(self.hooks)) if self._tables and self._rows else {}
        if not (self._diverged or all(table.is_finite for table in changes.values())):
            self._diverged = [(self._context.step, self.worker, "embeddings")]
        result = ParameterAveragingTrainingResult(
            rows=self._rows,
            parameters=values.parameters if self._rows else None,
            updater_state=state,
            score=self._loss_sum / max(self._rows, 1),
            opening_score=self._opening_loss,
            buffers=values.buffers,
            counters=values.counters,
            diverged=self._diverged,
            training_stats=stats,
            listener_meta_data=self._records.meta_data,
            listener_static_info=self._records.static_info,
            listener_updates=self._records.updates,
        )
        result.row_changes = changes
        return result

    def train(self, round: Round, loader: MinibatchReader) -> ParameterAveragingTrainingResult:
        """A whole round, from the state that was loaded."""
        self.begin(round)
        for minibatch, seconds in timed(loader.minibatches("train", round.epoch - 1, round.start, round.stop)):
            self.step(minibatch, seconds)
        return self.finish()

    def validate(self, state: State, shards: Mapping[str, Shard]) -> Evaluation:
        """Score ``state`` on this worker's validation rows."""
        self.network.load(state.values)
        if self._tables:
            self._tables.catch_up()
        loader = self.job.loader(shards, batch_size=self.job.model.scoring_rows)
        return Evaluation.of(self.network, self.job.labels, loader.minibatches("validation"), metrics=self.job.metrics)


def train_round(
    job: Job,
    state: State,
    round: Round,
    worker: int,
    shards: Mapping[str, Shard],
    gpu: int | None = None,
    tables: Tables | None = None,
) -> ParameterAveragingTrainingResult:
    """A whole round on a new replica. Send the result off before the next, as its arrays may be the live ones."""
    if not len(shards["train"]):
        return ParameterAveragingTrainingResult()
    stats = SparkTrainingStats()
    with ExitStack() as lent:
        with stats.timed("model_init", round.number, worker):
            replica = Replica(job, worker, gpu, lent.enter_context(job.network(gpu)))
            replica.follow(tables or Tables.of(state.tables))
            replica.load(state, round)
            loader = replica.loader(shards)
        return replica.train(round, loader).merge(ParameterAveragingTrainingResult(training_stats=stats))


class Lookahead:
    """``timed`` minibatches, of which a worker that is waiting for others can fetch the next one early."""

    def __init__(self, minibatches: Iterable[Rows]) -> None:
        self._minibatches, self._fetched = timed(minibatches), deque[tuple[Rows, float]]()

    @property
    def is_ahead(self) -> bool:
        return bool(self._fetched)

    def peek(self) -> Rows | None:
        if not self._fetched:
            self._fetched.extend(islice(self._minibatches, 1))
        return self._fetched[0][0] if self._fetched else None

    def __iter__(self) -> Iterator[tuple[Rows, float]]:
        while self.peek() is not None:
            yield self._fetched.popleft()


def timed(minibatches: Iterable[Rows]) -> Iterator[tuple[Rows, float]]:
    """Each minibatch, with the seconds that fetching it took."""
    clock = time.perf_counter()
    for minibatch in minibatches:
        yield minibatch, time.perf_counter() - clock
        clock = time.perf_counter()
