"""Resilient propagation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sparktrain import checks
from sparktrain.optim.base import Optimizer, Step
from sparktrain.optim.matrices import library_of
from sparktrain.serialization import storable


@storable
@dataclass(frozen=True, kw_only=True)
class Rprop(Optimizer):
    """Move each parameter against its gradient's sign, by a step size of its own that starts at ``learning_rate``.

    The size is multiplied by ``increase`` while the sign holds and by ``decrease`` when it flips, and stays between
    ``min_learning_rate`` and ``max_learning_rate``. Unlike PyTorch's Rprop, it skips no step after a flip. Signs are
    noisy on small minibatches, so use large ones.
    """

    learning_rate: float = 0.01
    min_learning_rate: float = 1e-6
    max_learning_rate: float = 1.0
    increase: float = 1.05
    decrease: float = 0.8

    slots = 2  # The step sizes, and the last gradient.

    def __post_init__(self) -> None:
        if callable(self.learning_rate):
            raise ValueError("Rprop adapts its own step sizes and takes no schedule. Pass a number as learning_rate.")
        super().__post_init__()
        if any(group.rate_factor is not None for group in self.groups or ()):
            raise ValueError("Rprop adapts each parameter's step size itself. Leave rate_factor out of its groups.")
        low = checks.number("min_learning_rate", self.min_learning_rate, "(0, inf)")
        high = checks.number("max_learning_rate", self.max_learning_rate, f"[{low}, inf)")
        checks.number("learning_rate", self.learning_rate, f"[{low}, {high}]")
        checks.number("increase", self.increase, "[1, inf)")
        checks.number("decrease", self.decrease, "(0, 1]")

    def initial_state(self, parameters: np.ndarray) -> np.ndarray:
        state = super().initial_state(parameters)
        state[0] = self.learning_rate
        return state

    # Step sizes change by factors, so workers' sizes take the geometric mean.
    def to_mergeable(self, state: np.ndarray) -> np.ndarray:
        return np.stack([np.log(state[0]), state[1]])

    def from_mergeable(self, mean: np.ndarray) -> np.ndarray:
        return np.stack([np.exp(mean[0]), mean[1]])

    def direction(self, gradient: np.ndarray, state: np.ndarray, step: Step) -> None:
        xp = library_of(gradient)
        sizes, previous = state
        agreement, factor = step.scratch
        xp.sign(previous, out=agreement)
        previous[:] = gradient
        agreement *= xp.sign(previous, out=gradient)
        # The parabola through (-1, decrease), (0, 1) and (1, increase) picks each factor without a mask.
        xp.multiply(agreement, (self.increase + self.decrease) / 2 - 1, out=factor)
        factor += (self.increase - self.decrease) / 2
        factor *= agreement
        factor += 1
        sizes *= factor
        xp.clip(sizes, self.min_learning_rate, self.max_learning_rate, out=sizes)
        gradient *= sizes
