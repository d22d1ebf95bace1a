"""The exchange whose workers stay up. The driver steers them, takes snapshots, and starts them again after a loss."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Generic, TypeVar

from pyspark import SparkContext

from sparktrain.algorithms.peers import Part, PeerAlgorithm
from sparktrain.errors import DivergenceError, TrainingError
from sparktrain.mesh.node import LostError
from sparktrain.mesh.options import MeshOptions
from sparktrain.spark import jvm
from sparktrain.spark.exchange.barrier_stage import BarrierStage, MisplacedWorkerError
from sparktrain.spark.exchange.messages import Command, Trained
from sparktrain.spark.session.shipping import Shipment
from sparktrain.spark.session.slots import SlotRequirement
from sparktrain.spark.shards.classic import RddShards
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.loop import Commit
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.schedule import Round
from sparktrain.training.state import State
from sparktrain.training.worker import Job

logger = logging.getLogger("sparktrain")
R = TypeVar("R")
_SECONDS_BETWEEN_REPORTS = 1.0
_TRAINING_FOR_EACH_SNAPSHOT = 50
_SECONDS_FOR_A_PARAMETER = 1e-7  # In a snapshot, as a guess until one has been taken.
_IDLE_SECONDS = 0.5


class BarrierExchange(Generic[Part]):
    """Runs rounds in one barrier stage, and starts another when that is lost.

    Rounds are deterministic. So a new stage gets the last snapshot, and silently repeats the rounds since.
    """

    name, is_stopped = "allreduce", False

    def __init__(
        self,
        shards: RddShards,
        job: Job,
        algorithm: PeerAlgorithm[Part],
        shipment: Shipment,
        options: MeshOptions,
        stats: SparkTrainingStats,
        slots: SlotRequirement,
    ) -> None:
        self._context: SparkContext = shards.context
        self._shards, self._algorithm, self._options, self._stats = shards, algorithm, options, stats
        self._slots = slots
        with job.model.without_trained_values():
            self._work = shards.cluster.share(shipment.wrap((job, algorithm)))
        self._stage: BarrierStage | None = None
        self._since_snapshot: list[Round] = []
        self._rounds_in_a_span, self._latest_round = 1, 0
        self._unsaved_seconds, self._snapshot_seconds = 0.0, 0.005
        self._losses: list[bool] = []  # Since a new round last committed: whether each was the user's error.
        self._diverged: str | None = None
        self._brings_rows = False
        self._in_use, self._used_at, self._closing = threading.RLock(), time.monotonic(), threading.Event()
        self._watcher = threading.Thread(target=self._yield_slots, name="sparktrain-watcher", daemon=True)
        self._watcher.start()

    def start(self, state: State) -> None:
        self._snapshot = state
        self._snapshot_seconds += state.size * _SECONDS_FOR_A_PARAMETER
        self._state: State | None = state

    @property
    def state(self) -> State:
        return self._state or self._with_stage(self._take_snapshot)

    def advance(self, rounds: Sequence[Round]) -> list[Commit]:
        commits = [] if self._diverged else self._with_stage(lambda stage: self._train(stage, rounds))
        if not commits:
            raise DivergenceError(self._diverged)
        self._losses.clear()
        if self._unsaved_seconds > _TRAINING_FOR_EACH_SNAPSHOT * self._snapshot_seconds:
            self._with_stage(self._take_snapshot)
        return commits

    def meet(self) -> str | None:
        """Start the workers now, with no second try. Return the cause if they could not reach each other."""
        with self._in_use:
            try:
                self._start_stage().ask(Command("train", []))  # They answer once they have reached each other.
                self._used_at = time.monotonic()
            except (LostError, TrainingError) as error:
                cancellation = self._stage and self._stage.cancellation
                self._end_stage(is_orderly=isinstance(error, MisplacedWorkerError))
                if cancellation:
                    raise TrainingError(f"The fit's Spark job was cancelled: {cancellation}") from None
                return None if isinstance(error, MisplacedWorkerError) else str(error).splitlines()[0]
        return None

    def validate(self) -> Evaluation:
        return reduce(Evaluation.merge, self._with_stage(lambda stage: stage.ask(Command("validate"))))

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self._end_stage()
        self._work.destroy()

    def _train(self, stage: BarrierStage, rounds: Sequence[Round]) -> list[Commit]:
        span = list(rounds[: self._rounds_in_a_span])
        began = time.monotonic()
        replies: list[Trained] = stage.ask(Command("train", span))
        seconds, commits = time.monotonic() - began, []
        for round, reports in zip(span, zip(*(reply.reports for reply in replies), strict=True), strict=False):
            result = Result.merge(*(report.result() for report in reports))
            commits.append(Commit(round, self._algorithm.complete(result, [report.means for report in reports])))
            self._since_snapshot.append(round)
            self._state, self._latest_round = None, round.number
        self._diverged = replies[0].diverged
        if self._diverged:  # The workers' state may be spoiled. A new stage repeats the good rounds.
            self._end_stage()
        self._unsaved_seconds += seconds
        wanted = int(len(span) * _SECONDS_BETWEEN_REPORTS / seconds)
        self._rounds_in_a_span = max(1, min(wanted, 8 * self._rounds_in_a_span, self._algorithm.rounds_at_once))
        return commits

    def _take_snapshot(self, stage: BarrierStage) -> State:
        began = time.monotonic()
        with self._stats.timed("snapshot", self._latest_round):
            self._state = self._algorithm.join(stage.ask(Command("snapshot")))
        self._snapshot, self._since_snapshot = self._state, []
        self._unsaved_seconds, self._snapshot_seconds = 0.0, time.monotonic() - began
        return self._state

    def _with_stage(self, action: Callable[[BarrierStage], R]) -> R:
        with self._in_use:
            while True:
                try:
                    value = action(self._stage or self._start_stage())
                    self._used_at = time.monotonic()
                    return value
                except LostError as error:
                    if cancellation := self._stage and self._stage.cancellation:
                        self._end_stage(is_orderly=False)
                        raise TrainingError(f"The fit's Spark job was cancelled: {cancellation}") from None
                    self._end_stage(is_orderly=isinstance(error, MisplacedWorkerError))
                    self._allow_restart(error)
                except BaseException:
                    self._end_stage(is_orderly=False)
                    raise

    def _allow_restart(self, error: LostError) -> None:
        """Count a lost stage, and raise an error if the workers may not start again.

        An error in the user's code gets a second try, as a task would. It is raised when it comes again.
        """
        if isinstance(error, MisplacedWorkerError) and not self._brings_rows:
            logger.info("Workers ran on executors without their shards, and will fill them")
            self._brings_rows = True
            return
        cause = error.cause.splitlines()[0]
        is_over = len(self._losses) >= self._options.max_restarts
        if error.is_users and (is_over or any(self._losses)):
            raise TrainingError(error.cause) from None
        if is_over:
            remedy = (
                "See the executors' logs for why they end, and raise max_restarts or timeout if that will pass"
                if self._latest_round
                else "The driver and all executors must be able to reach each other: check bind_address, port_range "
                "and the firewall"
            )
            raise TrainingError(
                f"The workers were lost after round {self._latest_round}, and the limit of "
                f"max_restarts={self._options.max_restarts} is reached. The last cause: {cause.rstrip('.')}. {remedy}."
            ) from None
        self._losses.append(error.is_users)
        logger.warning("The workers start again from round %d, because: %s", self._snapshot_round + 1, cause)

    @property
    def _snapshot_round(self) -> int:
        return self._latest_round - len(self._since_snapshot)

    def _start_stage(self) -> BarrierStage:
        workers, algorithm = len(self._shards.workers), self._algorithm
        with self._stats.timed("meet", self._latest_round):
            self._slots.require(self._shards.cluster, workers, self._options.timeout if self._losses else 0)
            self._shards.spread(self._stats, self._latest_round, is_needed=True)
            self._stage = BarrierStage(self._shards, self._options, algorithm.largest_message(self._snapshot))
            self._stage.start(self._work, algorithm.split(self._snapshot, workers), brings_rows=self._brings_rows)
        self._brings_rows = False
        for first in range(0, len(self._since_snapshot), algorithm.rounds_at_once):
            with self._stats.timed("replay", self._latest_round):
                self._stage.ask(Command("train", self._since_snapshot[first : first + algorithm.rounds_at_once]))
        return self._stage

    def _end_stage(self, *, is_orderly: bool = True) -> None:
        stage, self._stage = self._stage, None
        if stage is not None:
            stage.close(is_orderly=is_orderly)

    def _yield_slots(self) -> None:
        """End the idle stage when another Spark job is waiting.

        A callback that runs a Spark job would wait for ever for the slots that the idle stage holds.
        """
        while not self._closing.wait(_IDLE_SECONDS / 2):
            if time.monotonic() - self._used_at > _IDLE_SECONDS and self._in_use.acquire(blocking=False):
                try:
                    if self._stage is not None and jvm.active_jobs(self._context) > 1:
                        with suppress(LostError):
                            self._state or self._take_snapshot(self._stage)
                        self._end_stage()
                finally:
                    self._in_use.release()
        jvm.end_thread(self._context)
