"""One worker's part of a round, and of a validation."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparktrain.data.labels import ClassLabels, Targets
from sparktrain.data.loader import Loader
from sparktrain.models.base import Model, Signature
from sparktrain.optim.base import Updater
from sparktrain.optim.schedules import rate_at
from sparktrain.randomness import generator
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.hooks import TrainingHook
from sparktrain.training.listeners import TrainingListener, WorkerContext
from sparktrain.training.plan import Plan, Round
from sparktrain.training.records import StatsStorage
from sparktrain.training.result import ParameterAveragingTrainingResult
from sparktrain.training.state import State
from sparktrain.training.stats import SparkTrainingStats


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """What stays the same throughout a fit, and so travels to the workers once."""

    run_id: str
    model: Model
    signature: Signature
    labels: ClassLabels | Targets
    plan: Plan
    hooks: Sequence[TrainingHook] = ()
    listeners: Sequence[TrainingListener] = ()


@np.errstate(over="ignore", invalid="ignore")  # The commit reports a round that diverges.
def train_round(job: Job, state: State, round: Round, worker: int, loader: Loader) -> ParameterAveragingTrainingResult:
    """Train a copy of ``state`` on this worker's minibatches of the round."""
    if not loader.rows("train"):
        return ParameterAveragingTrainingResult()
    plan, optimizer, stats, records = job.plan, job.plan.optimizer, SparkTrainingStats(), StatsStorage()
    with stats.timed("model_init", round.number, worker):
        hooks, listeners = copy.deepcopy((job.hooks, job.listeners))
        network = state.copy_into(job.model.build(job.signature))
        network.random = generator(plan.seed, "worker", epoch=round.epoch, round=round.number, worker=worker)
        kept = state.updater_state
        updater_state = optimizer.initial_state(network.flat_parameters) if kept is None else kept.copy()
        updater = Updater(optimizer, network.flat_parameters, updater_state)
    context = WorkerContext(
        run_id=job.run_id, worker=worker, epoch=round.epoch, round=round.number, model=network, router=records
    )
    context.step = steps_before = plan.steps_before(round)
    state_born = 0 if plan.average_optimizer_state else steps_before
    if round.number == 1:
        for listener in listeners:
            listener.on_start(context)

    rows, loss_sum, laps = 0, 0.0, _Laps()
    for minibatch in loader.minibatches("train", round.epoch - 1, round.start, round.stop):
        step, size = steps_before + minibatch.position.step - round.start, len(minibatch)
        laps.end("get_data")
        for hook in hooks:
            hook.pre_update(minibatch, network)
        laps.end("hooks")
        loss = 0.0
        if len(minibatch):  # A hook may have dropped every row.
            loss, gradient = network.loss_and_gradient(minibatch)
            laps.end("gradient")
            updater.step(gradient, rate_at(optimizer.learning_rate, step, plan.total_steps), step + 1 - state_born)
            laps.end("update")
        rows, loss_sum = rows + size, loss_sum + loss * size
        for hook in hooks:
            hook.post_update(minibatch, network)
        context.step, context.loss, context.rows = step + 1, loss, size
        for listener in listeners:
            listener.on_step(context)
        laps.end("hooks")
    for listener in listeners:
        listener.on_round_end(context)

    for phase, seconds in laps.seconds.items():
        stats.add(phase, laps.start, seconds, round.number, worker, rows)
    is_averaged = plan.average_optimizer_state and optimizer.slots
    return ParameterAveragingTrainingResult(
        rows=rows,
        parameters=network.flat_parameters if rows else None,
        updater_state=optimizer.to_mergeable(updater_state) if is_averaged else None,
        score=loss_sum / max(rows, 1),
        buffers=network.buffers,
        counters=network.counters,
        training_stats=stats,
        listener_meta_data=records.meta_data,
        listener_static_info=records.static_info,
        listener_updates=records.updates,
    )


def validate(job: Job, state: State, loader: Loader) -> Evaluation:
    """Score ``state`` on this worker's validation rows."""
    network = state.copy_into(job.model.build(job.signature))
    return Evaluation.of(network, job.labels, loader.minibatches("validation"))


class _Laps:
    """Adds the time since the last lap to a phase. Cheap enough to call several times in each step."""

    def __init__(self) -> None:
        self.start, self._last = time.time(), time.perf_counter()
        self.seconds = dict.fromkeys(("get_data", "gradient", "update", "hooks"), 0.0)

    def end(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now
