"""The state that a round starts from, and the commit that gives the next one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparktrain.errors import DivergenceError
from sparktrain.models.base import Model, Network, Signature, Values
from sparktrain.optim.base import Updater
from sparktrain.optim.schedules import rate_at
from sparktrain.optim.sgd import SGD
from sparktrain.randomness import generator
from sparktrain.serialization import storable
from sparktrain.training.result import ParameterAveragingTrainingResult
from sparktrain.training.schedule import Plan, Round

_PLAIN_AVERAGING = SGD(learning_rate=1.0)


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class State:
    """Never changed in place. An optimizer state of ``None`` is the initial one."""

    parameters: np.ndarray
    buffers: np.ndarray
    counters: np.ndarray
    updater_state: np.ndarray | None = None
    outer_state: np.ndarray | None = None
    updater_steps: int = 0  # How many steps have gone into ``updater_state``.

    @classmethod
    def initial(cls, network: Network, seed: int) -> State:
        network.initialize(generator(seed, "initialize"))
        return cls(**network.export()._asdict())

    def for_workers(self) -> State:
        return replace(self, outer_state=None)

    def for_scoring(self) -> State:
        return replace(self, outer_state=None, updater_state=None, updater_steps=0)

    def network(self, model: Model, signature: Signature, gpu: int | None = None) -> Network:
        network = model.build(signature, gpu=gpu)
        network.load(self.values)
        return network

    def dense(self, model: Model, signature: Signature) -> State:
        """The same with every parameter in the flat vector."""
        return self

    def named(self, model: Model, signature: Signature) -> dict[str, Any]:
        return dict(self.network(model.on_cpu(), signature).named_parameters)

    @property
    def values(self) -> Values:
        return Values(self.parameters, self.buffers, self.counters)


@np.errstate(all="ignore")
def commit(state: State, result: ParameterAveragingTrainingResult, plan: Plan, round: Round) -> State:
    """Apply the outer optimizer, whose gradient is the way back from the workers' mean to where they started."""
    mean, buffers, merged = result.parameters, result.buffers, result.updater_state
    steps = (state.updater_steps + round.stop - round.start) * plan.average_optimizer_state
    if mean is None or buffers is None or result.counters is None:
        return replace(state, updater_steps=steps)  # No worker had a row in these steps.
    outer, parameters, outer_state = plan.outer_optimizer, mean, None
    if outer != _PLAIN_AVERAGING:
        parameters = state.parameters.astype(np.float64)
        outer_state = outer.initial_state(parameters) if state.outer_state is None else state.outer_state.copy()
        rate = rate_at(outer.learning_rate, round.number - 1, plan.total_rounds)
        Updater(outer, parameters, outer_state).step(np.subtract(parameters, mean, out=mean), rate, round.number)
    committed = State(
        parameters=parameters.astype(np.float32),
        buffers=buffers.astype(np.float32),
        counters=result.counters,
        updater_state=None if merged is None else plan.optimizer.from_mergeable(merged).astype(np.float32),
        outer_state=outer_state if outer.slots else None,
        updater_steps=steps,
    )
    changed = committed.buffers[committed.buffers != state.buffers]  # A constant mask may well hold infinities.
    arrays = (result.score, committed.parameters, changed, committed.updater_state)
    if not all(array is None or np.isfinite(array).all() for array in arrays):
        raise divergence(result, round)
    return committed


def divergence(result: ParameterAveragingTrainingResult, round: Round) -> DivergenceError:
    if result.diverged:
        step, worker, what = min(result.diverged)
        others = f", and {len(result.diverged) - 1} more workers diverged" if len(result.diverged) > 1 else ""
        where = f"worker {worker}'s {what} became NaN or infinite by step {step:,} of the fit{others}"
        remedy = 'Lower the optimizer\'s learning_rate, set its clip_norm, use normalize="auto", or check the hooks'
    else:
        where = "the workers' losses and parameters were finite, but the outer optimizer's step or the buffers were not"
        remedy = "Lower the outer_optimizer's learning_rate or momentum, or check the model's buffers"
    return DivergenceError(
        f"Training diverged in round {round.number} (epoch {round.epoch}): {where}. {remedy}. "
        "The error's last_good is the model before this round."
    )
