"""The exchange whose workers stay up. The driver steers them, takes snapshots, and starts them again after a loss."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import TypeVar

from pyspark import SparkContext

from sparktrain.algorithms.peers import Scheme
from sparktrain.errors import DivergenceError, TrainingError
from sparktrain.mesh.node import LostError
from sparktrain.mesh.options import MeshOptions
from sparktrain.spark import jvm
from sparktrain.spark.exchange import messages
from sparktrain.spark.exchange.barrier_stage import BarrierStage, MissedError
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
_IDLE_SECONDS = 0.5


class BarrierExchange:
    """Rounds are deterministic. So a new gang gets the last snapshot, and silently repeats the rounds since."""

    is_stopped = False

    def __init__(
        self,
        shards: RddShards,
        job: Job,
        scheme: Scheme,
        shipment: Shipment,
        options: MeshOptions,
        stats: SparkTrainingStats,
        room: SlotRequirement,
    ) -> None:
        self._context: SparkContext = shards.context
        self._shards, self._scheme, self._options, self._stats = shards, scheme, options, stats
        self._room = room
        self._work = shards.cluster.share(shipment.wrap((job, scheme)))
        self._gang: BarrierStage | None = None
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
        self._state: State | None = state

    @property
    def state(self) -> State:
        return self._state or self._with_gang(self._take_snapshot)

    def advance(self, rounds: Sequence[Round]) -> list[Commit]:
        commits = [] if self._diverged else self._with_gang(lambda gang: self._train(gang, rounds))
        if not commits:
            raise DivergenceError(self._diverged)
        self._losses.clear()
        is_due = self._unsaved_seconds > _TRAINING_FOR_EACH_SNAPSHOT * self._snapshot_seconds
        if is_due and self._scheme.can_restart_after(commits[-1].round):
            self._with_gang(self._take_snapshot)
        return commits

    def validate(self) -> Evaluation:
        return reduce(Evaluation.merge, self._with_gang(lambda gang: gang.ask("validate")))

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self._dismiss()
        self._work.destroy()

    def _train(self, gang: BarrierStage, rounds: Sequence[Round]) -> list[Commit]:
        span = list(rounds[: self._rounds_in_a_span])
        while not self._scheme.can_restart_after(span[-1]) and any(map(self._scheme.can_restart_after, span)):
            span.pop()
        began = time.monotonic()
        replies = gang.ask("train", span)
        seconds, commits = time.monotonic() - began, []
        for round, parts in zip(span, zip(*(reply["rounds"] for reply in replies), strict=True), strict=False):
            result = Result.merge(*(messages.to_result(report) for report, _ in parts))
            commits.append(Commit(round, self._scheme.complete(result, [extra for _, extra in parts])))
            self._since_snapshot.append(round)
            self._state, self._latest_round = None, round.number
        self._diverged = replies[0]["diverged"]
        if self._diverged:  # The workers' state may be spoiled. A new gang repeats the good rounds.
            self._dismiss()
        self._unsaved_seconds += seconds
        wanted = int(len(span) * _SECONDS_BETWEEN_REPORTS / seconds)
        self._rounds_in_a_span = max(1, min(wanted, 8 * self._rounds_in_a_span, self._scheme.rounds_at_once))
        return commits

    def _take_snapshot(self, gang: BarrierStage) -> State:
        began = time.monotonic()
        with self._stats.timed("snapshot", self._latest_round):
            self._state = self._scheme.join(gang.ask("snapshot"))
        if not self._since_snapshot or self._scheme.can_restart_after(self._since_snapshot[-1]):
            self._snapshot, self._since_snapshot = self._state, []
            self._unsaved_seconds, self._snapshot_seconds = 0.0, time.monotonic() - began
        return self._state

    def _with_gang(self, action: Callable[[BarrierStage], R]) -> R:
        with self._in_use:
            while True:
                try:
                    value = action(self._gang or self._assemble())
                    self._used_at = time.monotonic()
                    return value
                except LostError as error:
                    if cancellation := self._gang and self._gang.cancellation:
                        self._dismiss(is_orderly=False)
                        raise TrainingError(f"The fit's Spark job was cancelled: {cancellation}") from None
                    self._dismiss(is_orderly=isinstance(error, MissedError))
                    self._allow_restart(error)
                except BaseException:
                    self._dismiss(is_orderly=False)
                    raise

    def _allow_restart(self, error: LostError) -> None:
        """An error in the user's code gets a second try, as a task would. It is raised when it comes again."""
        if isinstance(error, MissedError) and not self._brings_rows:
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

    def _assemble(self) -> BarrierStage:
        workers, scheme = len(self._shards.workers), self._scheme
        with self._stats.timed("meet", self._latest_round):
            self._room.require(workers, self._options.timeout if self._losses else 0)
            self._shards.spread(self._stats, self._latest_round, is_needed=True)
            self._gang = BarrierStage(self._shards, self._options, scheme.largest_message(self._snapshot))
            self._gang.meet(self._work, scheme.split(self._snapshot, workers), brings_rows=self._brings_rows)
        self._brings_rows = False
        for first in range(0, len(self._since_snapshot), scheme.rounds_at_once):
            with self._stats.timed("replay", self._latest_round):
                self._gang.ask("train", self._since_snapshot[first : first + scheme.rounds_at_once])
        return self._gang

    def _dismiss(self, *, is_orderly: bool = True) -> None:
        gang, self._gang = self._gang, None
        if gang is not None:
            gang.close(is_orderly=is_orderly)

    def _yield_slots(self) -> None:
        """A callback that runs a Spark job would wait for ever for the slots that the idle gang holds."""
        while not self._closing.wait(_IDLE_SECONDS / 2):
            if time.monotonic() - self._used_at > _IDLE_SECONDS and self._in_use.acquire(blocking=False):
                try:
                    if self._gang is not None and jvm.active_jobs(self._context) > 1:
                        with suppress(LostError):
                            self._state or self._take_snapshot(self._gang)
                        self._dismiss()
                finally:
                    self._in_use.release()
        jvm.end_thread(self._context)
