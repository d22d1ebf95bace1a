"""Taking back a round that made the loss much worse. Only losses decide, so every exchange and every retry agrees."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sparktrain.inference.trained_model import TrainedModel
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.state import Guard, State

Train = Callable[[State], Result]  # Runs the round from a state, and commits nothing.
_LOWER_RATES = (1 / 2, 1 / 8, 1 / 64, 1 / 1024)


class Attempt(NamedTuple):
    start: State
    result: Result
    rollbacks: int = 0


def attempt(state: State, train: Train) -> Attempt:
    """The round as it is to be committed. Its result is always that of the last call of ``train``.

    Hard rows raise the loss too. So a suspect round is compared with the same rows at a rate of zero.
    """
    result, guard = train(state), state.guard
    if guard is None or not result.rows:
        return Attempt(state, result)
    usual = result.opening_score if guard.usual_loss is None else guard.usual_loss
    if guard.usual_loss is None:
        guard = replace(guard, first_loss=max(guard.first_loss, abs(usual)))
    loss, rows, floor = _loss(result), result.rows, guard.first_loss / 10

    def is_far_above(value: float, level: float) -> bool:
        noise = 0.5 + 32 / math.sqrt(rows)
        return not value <= level + max(noise * abs(level), floor) or value == math.inf

    if not is_far_above(loss, usual):
        usual = min(usual, (usual + loss) / 2) if state.fallback is not None else loss
        return Attempt(replace(state, guard=replace(guard, usual_loss=usual)), result)

    start = replace(state, outer_state=None)
    if state.fallback is not None and is_far_above(result.opening_score, usual):  # The last commit did it.
        start = replace(start, parameters=state.fallback)
    at_rest = _loss(train(replace(start, guard=replace(guard, rate_scale=0.0))))
    if at_rest == math.inf or not is_far_above(loss, at_rest):
        state = replace(state, guard=replace(guard, usual_loss=loss))
        return Attempt(state, train(state))

    for rollbacks, scale in enumerate(_LOWER_RATES, start=1):
        start = replace(start, guard=replace(guard, rate_scale=guard.rate_scale * scale, usual_loss=at_rest))
        lowered = Attempt(start, train(start), rollbacks)
        if not is_far_above(_loss(lowered.result), at_rest):
            break
    return lowered


def _loss(result: Result) -> float:
    return result.score if math.isfinite(result.score) and not result.diverged else math.inf


def first_guard(earlier: TrainedModel | None) -> Guard:
    """A well-fitted model's loss is near zero, and is no measure of what is much worse."""
    losses = [abs(each["loss"]) for each in earlier.rounds[:1]] if earlier else []
    losses += [earlier.state.guard.first_loss] if earlier and earlier.state.guard else []
    return Guard(first_loss=max(losses, default=0.0))
