"""What all optimizers share: settings in an ``Optimizer``, and the changing part in an ``Updater``."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparktrain import checks
from sparktrain.data.indexing import ranges
from sparktrain.optim.groups import ParameterGroup
from sparktrain.optim.matrices import Matrices, library_of
from sparktrain.optim.schedules import Schedule, check_rate, rate_at

# A moving average of zeros decays into denormal floats, which many CPUs handle a hundred times slower.
# Adding and subtracting this rounds such values to zero and leaves those above about 1e-17 as they were.
_TINY = 1e-24
_STEPS_BETWEEN_FLUSHES = 32


def decayed_count(factor: float, steps: int) -> float:
    """``1 + factor + factor ** 2 + ...``, with that many terms."""
    return (1 - factor**steps) / (1 - factor)


class SparseGradient(NamedTuple):
    """A gradient that is zero except in runs that do not overlap. ``values`` holds them one after another."""

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @property
    def indices(self) -> np.ndarray:
        return ranges(self.starts, self.lengths)


class Step(NamedTuple):
    """What an update rule is told about one step, besides the gradient and its own state."""

    rate: float
    number: int  # 1 at the state's first step.
    scratch: np.ndarray  # Two rows as long as the gradient, so that no rule needs to allocate.
    matrices: Matrices  # Where the hidden matrices lie in the gradient.


@dataclass(frozen=True, kw_only=True)
class Optimizer(ABC):
    """An update rule's settings. Its state is an array with one row for each of its ``slots``.

    Args:
        learning_rate: A constant rate, or a schedule.
        clip_norm: Scale the gradient down whenever its Euclidean norm is above this.
        weight_decay: Add ``weight_decay * parameters`` to the gradient, after clipping.
        groups: For a module, a list of ``ParameterGroup`` objects, which have rates or decays of their own.
    """

    learning_rate: float | Schedule = 1e-3
    clip_norm: float | None = None
    weight_decay: float = 0.0
    groups: Sequence[ParameterGroup] | None = None

    def __post_init__(self) -> None:
        check_rate(self.learning_rate)
        checks.number("weight_decay", self.weight_decay)
        if self.clip_norm is not None:
            checks.number("clip_norm", self.clip_norm, "(0, inf)")
        if self.groups is not None:
            for group in checks.instance("groups", self.groups, Sequence, "a list"):
                checks.instance("Each of groups", group, ParameterGroup, "an st.ParameterGroup")
            object.__setattr__(self, "groups", tuple(self.groups) or None)

    @property
    @abstractmethod
    def slots(self) -> int:
        """How many values the rule keeps for each parameter."""

    # These two say how the state may be compressed. A slot that neither names travels exactly.
    @property
    def momentum_decay(self) -> float | None:
        """The factor by which the first slot fades in a step, if it is a momentum."""
        return None

    @property
    def keeps_squares(self) -> bool:
        """Whether the last slot adds up squares of gradients."""
        return False

    @property
    def identity(self) -> Mapping[str, object] | None:
        """What a resumed fit must share of it, where the options do not show that."""
        return None

    def settled(self, *, is_outer: bool) -> Optimizer:
        """This optimizer with each ``"auto"`` chosen, for its place as the workers' optimizer or the outer one."""
        return self

    def initial_state(self, parameters: np.ndarray) -> np.ndarray:
        return np.zeros((self.slots, len(parameters)), parameters.dtype)

    def to_mergeable(self, state: np.ndarray) -> np.ndarray:
        """The state in a form whose arithmetic mean over workers is the right one."""
        return state

    def from_mergeable(self, mean: np.ndarray) -> np.ndarray:
        return mean

    def total_weights(self, steps: int) -> list[float]:
        """The total weight that each slot gives the gradients of that many steps. A warm start converts by it."""
        return [1.0] * self.slots

    def decay(self, parameters: np.ndarray, gradient: np.ndarray, scratch: np.ndarray, rate: float) -> None:
        gradient += library_of(gradient).multiply(parameters, self.weight_decay, out=scratch)

    @abstractmethod
    def direction(self, gradient: np.ndarray, state: np.ndarray, step: Step) -> None:
        """Advance ``state``, and overwrite ``gradient`` with the amount to subtract from the parameters."""

    def fused_step(
        self, parameters: np.ndarray, gradient: SparseGradient, state: np.ndarray, rate: float, count: int
    ) -> bool:
        """Do ``decay``, ``direction`` and the subtraction in one compiled pass, and say whether a kernel did."""
        return False


class Updater:
    """Applies an optimizer to ``parameters`` and ``state`` in place."""

    def __init__(
        self, optimizer: Optimizer, parameters: np.ndarray, state: np.ndarray, matrices: Matrices | None = None
    ) -> None:
        self.optimizer = optimizer
        self._matrices = Matrices() if matrices is None else matrices
        self.parameters = parameters
        self.state = state
        self._scratch = self._empty_rows(3)  # Rows that are never used take no memory.
        self._whole = np.array([0]), np.array([len(parameters)])
        is_own = type(optimizer).__module__.startswith("sparktrain.")  # A subclass may have another rule.
        self._may_fuse = is_own and tuple(state.shape) == (optimizer.slots, len(parameters))

    def _empty_rows(self, rows: int) -> np.ndarray:
        return np.empty((rows, len(self.parameters)), self.parameters.dtype)

    def export_state(self) -> np.ndarray:
        return self.state

    def step_at(self, gradient: Any, step: int, total_steps: int, rate_scale: float, count: int) -> None:
        """Take that step of a fit, at the rate that the optimizer has for it."""
        self.step(gradient, rate_at(self.optimizer.learning_rate, step, total_steps) * rate_scale, count)

    def step(self, gradient: np.ndarray | SparseGradient, rate: float, count: int) -> None:
        """Take one step, using up ``gradient``. A sparse one moves only its own entries and their state."""
        if isinstance(gradient, SparseGradient) and self.optimizer.weight_decay:  # Decay moves every parameter.
            dense = self._scratch[2]
            dense.fill(0)
            dense[gradient.indices] = gradient.values
            gradient = dense
        if isinstance(gradient, SparseGradient):
            self._step_in_runs(gradient, rate, count)
            return
        self._clip(gradient)
        fits = gradient.shape == self.parameters.shape
        if not (fits and self._fused(SparseGradient(gradient, *self._whole), rate, count)):
            self._move(self.optimizer, self._matrices, self.parameters, gradient, self.state, rate, count)
        self._flush(self.state, count)

    def _step_in_runs(self, gradient: SparseGradient, rate: float, count: int) -> None:
        self._clip(gradient.values)
        if count % _STEPS_BETWEEN_FLUSHES == 0 or not self._fused(gradient, rate, count):
            indices = gradient.indices
            parameters, state = self.parameters.take(indices), self.state.take(indices, axis=1)
            matrices = self._matrices.within(gradient.starts, gradient.lengths)
            self._move(self.optimizer, matrices, parameters, gradient.values, state, rate, count)
            self._flush(state, count)
            for whole, part in zip((self.parameters, *self.state), (parameters, *state), strict=True):
                whole[indices] = part

    def _fused(self, gradient: SparseGradient, rate: float, count: int) -> bool:
        return self._may_fuse and self.optimizer.fused_step(self.parameters, gradient, self.state, rate, count)

    def _clip(self, gradient: np.ndarray) -> None:
        if (most := self.optimizer.clip_norm) is not None:
            norm = math.sqrt(np.dot(gradient, gradient))
            if norm == math.inf:  # The squares overflowed, which is just when clipping matters most.
                norm = math.sqrt(np.einsum("i,i", gradient, gradient, dtype=np.float64))
            if norm > most:
                gradient *= most / norm

    def _move(
        self,
        optimizer: Optimizer,
        matrices: Matrices,
        parameters: np.ndarray,
        gradient: np.ndarray,
        state: np.ndarray,
        rate: float,
        count: int,
    ) -> None:
        scratch = self._scratch[:2, : len(gradient)]
        if optimizer.weight_decay:
            optimizer.decay(parameters, gradient, scratch[0], rate)
        optimizer.direction(gradient, state, Step(rate, count, scratch, matrices))
        parameters -= gradient

    def _flush(self, state: np.ndarray, count: int) -> None:
        if count % _STEPS_BETWEEN_FLUSHES == 0:
            state += _TINY
            state -= _TINY
