"""The one round loop. Only the exchange, which carries a round to the workers and back, varies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from sparktrain.optim.schedules import rate_at
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.options import TrainingOptions
from sparktrain.training.plan import Plan, Round
from sparktrain.training.progress import Progress
from sparktrain.training.records import StatsStorageRouter
from sparktrain.training.result import ParameterAveragingTrainingResult
from sparktrain.training.state import State
from sparktrain.training.stats import SparkTrainingStats


class Commit(NamedTuple):
    round: Round
    state: State
    result: ParameterAveragingTrainingResult


class Exchange(Protocol):
    @property
    def is_stopped(self) -> bool:
        """Whether the fit is to end with the rounds that have been yielded."""

    def advance(self, state: State, rounds: Sequence[Round]) -> Iterator[Commit]:
        """Run the rounds from ``state``, and yield each one that commits."""

    def validate(self, state: State) -> Evaluation:
        """Score ``state`` on all workers' validation rows."""


@dataclass(kw_only=True)
class Journal:
    """The record of a fit."""

    router: StatsStorageRouter
    stats: SparkTrainingStats = field(default_factory=SparkTrainingStats)
    history: list[dict[str, Any]] = field(default_factory=list)
    rounds: list[dict[str, Any]] = field(default_factory=list)

    def add_round(self, plan: Plan, round: Round, result: ParameterAveragingTrainingResult) -> None:
        rate = rate_at(plan.optimizer.learning_rate, plan.steps_before(round), plan.total_steps)
        place = {"round": round.number, "epoch": round.epoch, "steps": round.stop - round.start}
        self.rounds.append({**place, "examples": result.rows, "loss": result.score, "learning_rate": rate})
        if result.training_stats is not None:
            self.stats.events += result.training_stats.events
        for put, records in (
            (self.router.put_storage_meta_data, result.listener_meta_data),
            (self.router.put_static_info, result.listener_static_info),
            (self.router.put_update, result.listener_updates),
        ):
            if records:
                put(sorted(records, key=lambda record: record.worker_id))


def train(
    exchange: Exchange, state: State, plan: Plan, options: TrainingOptions, journal: Journal, *, validates: bool
) -> State:
    """Run all epochs from ``state``, and return the last committed one."""
    with closing(Progress(plan, enabled=options.progress)) as progress:
        for epoch in range(1, plan.epochs + 1):
            rows, loss_sum = 0, 0.0
            for commit in exchange.advance(state, plan.rounds(epoch)):
                round, state, result = commit
                rows, loss_sum = rows + result.rows, loss_sum + result.score * result.rows
                if not options.collect_training_stats:
                    result.set_stats(None)
                journal.add_round(plan, round, result)
                for listener in options.listeners:
                    listener.on_result(result)
                progress.round_ended(epoch, result.rows, loss_sum / max(rows, 1))

            record = {"epoch": epoch, "examples": rows, "loss": loss_sum / max(rows, 1)}
            if validates:
                with journal.stats.timed("validate", round.number):
                    metrics = exchange.validate(state).metrics()
                record |= {f"val_{name}": value for name, value in metrics.items() if not isinstance(value, list)}
            journal.history.append(record)
            progress.epoch_ended(record)
            if exchange.is_stopped:
                break
    return state
