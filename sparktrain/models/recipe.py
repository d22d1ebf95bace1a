"""``Recipe``: all that ``"auto"`` chooses for one kind of model.

Each rule reads sizes and never timings, so that a seed reproduces the model. The rules here suit a network of dense
layers, and a model overrides those that do not suit it.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from sparktrain.models.signature import Signature
from sparktrain.optim.adaptive import Adam, AdamW
from sparktrain.optim.base import Optimizer
from sparktrain.optim.matrices import Matrices
from sparktrain.optim.muon import Muon
from sparktrain.optim.rows import RowAdaGrad
from sparktrain.optim.schedules import LinearDecay, WarmUp
from sparktrain.optim.sgd import SGD

FEWEST_WORKERS_FOR_MUON, FEWEST_ROUNDS_FOR_MUON = 3, 16
MOST_EPOCHS, MOST_MUON_MOMENTUM = 30, 0.65
_STEPS_IN_AN_EPOCH, _WIDE_ROW = 200, 512
_VALUES_IN_A_FIT, _FEWEST_STEPS, _MOST_STEPS = 1.4e8, 700, 3000
_MANY_FLAGS, _ROWS_OF_A_FLAG_FOR_AN_EPOCH, _ROWS_FOR_ONE_EPOCH = 256, 10, 50_000
_LEAST_NOVELTY = 0.25
_MOST_OUTER_MOMENTUM, _ROUNDS_TO_BUILD_MOMENTUM = 0.8, 8
_MUON_DISTANCE, _MOST_MUON_RATE = 0.3, 0.025
_WARM_UP, _WARM_UP_UNDER_MUON = 0.1, 0.3
_MOST_DECAY, _DECAY_ROWS, _STEPS_TO_MEMORIZE = 4, 600, 250


class Sizes(Protocol):
    """What a recipe knows of a fit."""

    @property
    def signature(self) -> Signature: ...

    @property
    def rows(self) -> int:
        """Those trained on in one epoch."""

    @property
    def workers(self) -> int: ...

    @property
    def flags(self) -> int:
        """The categories and tokens among the features."""

    @property
    def class_shares(self) -> np.ndarray | None: ...

    @property
    def hidden_matrices(self) -> Matrices: ...

    @property
    def earlier_steps(self) -> int:
        """How many steps the model of a warm start has taken, since its numbers last changed their meaning."""

    @property
    def earlier_parameters(self) -> np.ndarray | None:
        """The dense vector that a warm start begins with."""

    @property
    def places(self) -> float:
        """The training rows' mean length, where they differ in length, and otherwise 1."""


class Budget(NamedTuple):
    """How long a fit is. Steps are those of one worker."""

    epochs: int
    rounds: int
    steps: int
    steps_in_a_round: int


class Recipe:
    """A fit asks in the order of the methods, and gives each the choices so far, which may be the user's."""

    held_out: ClassVar[float] = 0.0  # The share of the rows that validates a fit which is given no validation.
    keeps_best_epoch: ClassVar[bool] = False
    update_size: ClassVar[float] = 1.0  # How large its parameters' usual steps are, beside an MLP's.
    rows_for_a_worker = 1000  # ``num_workers="auto"`` adds one for so many, so that each has enough steps.
    smallest_batch, largest_batch = 8, 256
    distance = 0.2  # The peak rate times the root of the steps.
    decays_weights = True
    passes_over_text = 1  # After so many epochs, it memorizes the rows by their words.
    fewest_steps_on_text = 150

    def __init__(self, model: Any, sizes: Sizes) -> None:
        self.model, self.sizes = model, sizes

    @property
    def dense_width(self) -> int:
        """How many numbers a row gives the first layer. A flag tells little, and is left out."""
        return 0 if self.sizes.signature.is_sparse else max(self.sizes.signature.inputs - self.sizes.flags, 0)

    @property
    def is_dense_network(self) -> bool:
        return not self.sizes.signature.is_sparse

    @property
    def best_epoch_slack(self) -> float:
        """The share by which a later epoch's validation loss may exceed the best, and still be kept."""
        return 0.0

    def batch_size(self) -> int:
        """Aim at 200 steps an epoch: small tables get enough steps, and large ones keep Python's cost per step small.

        Wide rows make a large model, whose updates cost much, and so get half as many.
        """
        steps = _STEPS_IN_AN_EPOCH // 2 if self.dense_width >= _WIDE_ROW else _STEPS_IN_AN_EPOCH
        return self.batch_for(steps, self.smallest_batch, self.largest_batch)

    def batch_for(self, steps_per_epoch: int, least: int, most: int) -> int:
        return clamp(power_of_two(self.sizes.rows / self.sizes.workers / steps_per_epoch), least, most)

    def epochs(self, steps_per_epoch: int, batch_size: int) -> int:
        """Take some thousand steps. Large minibatches of wide rows cost the most and teach the most, so fewer do.

        A network memorizes an id or a word once its rows come again. So the fewer rows a flag has, the fewer passes.
        """
        rows, flags = self.sizes.rows, self.sizes.flags
        steps = clamp(_VALUES_IN_A_FIT / max(self.dense_width * batch_size, 1), _FEWEST_STEPS, _MOST_STEPS)
        usual = clamp(math.ceil(steps / steps_per_epoch), 2, MOST_EPOCHS)
        if flags < _MANY_FLAGS:
            return usual
        epochs = clamp(rows / flags / _ROWS_OF_A_FLAG_FOR_AN_EPOCH, 2 if rows < _ROWS_FOR_ONE_EPOCH else 1, usual)
        return self.shortened_for_text(epochs, steps_per_epoch)

    def shortened_for_text(self, epochs: int, steps_per_epoch: int) -> int:
        """Cut the epochs by the share of rows that have a text of their own. A small table keeps enough steps."""
        novelties = [span.novelty for span in self.sizes.signature.layout.spans if span.novelty is not None]
        if not novelties:
            return epochs
        most = round(self.passes_over_text / max(*novelties, _LEAST_NOVELTY))
        return min(epochs, max(most, math.ceil(self.fewest_steps_on_text / steps_per_epoch)))

    def drifting_workers(self) -> int:
        """The fit takes as many rounds as an MLP needs on this many workers."""
        return self.sizes.workers

    def affordable_rounds(self, epochs: int) -> float:
        """How many rounds the fit's work pays for, if the model's state is so large that they may cost much."""
        return self.sizes.rows * epochs

    def outer_optimizer(self, budget: Budget) -> Optimizer:
        """Choose momentum or Muon, to make up for the way in which averaging shortens the step.

        Averaging shortens the directions that the workers disagree on the most, and Muon restores those. A round that
        is much of the whole fit has gone as far as it should in each direction, and is left as it is.
        """
        momentum = self.outer_momentum(budget)
        are_many = self.sizes.workers >= FEWEST_WORKERS_FOR_MUON and budget.rounds >= FEWEST_ROUNDS_FOR_MUON
        if are_many and self.is_dense_network and self.sizes.hidden_matrices:
            return Muon(momentum=min(momentum, MOST_MUON_MOMENTUM))
        return SGD(learning_rate=1.0, momentum=momentum, nesterov=momentum > 0)

    def outer_momentum(self, budget: Budget) -> float:
        """Choose a momentum that grows with the workers, if the rounds are enough to build it up."""
        wanted = 1 - self.sizes.workers ** (-1 / 3)
        return round(max(min(wanted, 1 - _ROUNDS_TO_BUILD_MOMENTUM / budget.rounds, _MOST_OUTER_MOMENTUM), 0), 2)

    def optimizer(self, budget: Budget, outer: Optimizer) -> Optimizer:
        """Choose Adam, warmed up and then decayed to zero.

        Momentum on top of momentum overshoots, so under an outer one, Adam's own must fade within a round. A network
        that sees few rows many times would memorize them, so its weights decay, by at most ``exp(-4)`` over the whole
        fit. Sparse rows go without, because decay would make each step visit every weight. So does a warm start.
        """
        muon, steps = outer if isinstance(outer, Muon) and self.sizes.hidden_matrices else None, budget.steps
        peak = self.peak_rate(budget, muon is not None)
        rate = WarmUp(LinearDecay(peak), fraction=_WARM_UP_UNDER_MUON if muon else _WARM_UP)
        settings: dict[str, Any] = {"learning_rate": rate}
        if outer.slots or muon:
            fading = two_digits(budget.steps_in_a_round / (budget.steps_in_a_round + 3))
            settings["beta1"] = min(max(fading, 0.6 if muon else 0), 0.9)
            settings["beta2"] = 1 - two_digits(min(max(10 / steps, 0.001), 0.1))
        if not (self.decays_weights and self.is_dense_network):
            return Adam(**settings)
        decay = min(budget.epochs * _DECAY_ROWS / self.sizes.rows, steps / _STEPS_TO_MEMORIZE, _MOST_DECAY)
        if muon:  # It lengthens the workers' decay with the rest of their change.
            decay *= (1 - muon.momentum) / muon.gain
        return AdamW(
            **settings, weight_decay=0.0 if self.sizes.earlier_steps else two_digits(decay / (peak * steps / 2))
        )

    def peak_rate(self, budget: Budget, is_under_muon: bool) -> float:
        return two_digits(self.new_models_rate(budget, is_under_muon) * self.share_of_steps(budget))

    def new_models_rate(self, budget: Budget, is_under_muon: bool) -> float:
        """Divide the rate by the root of the steps, as a short fit has as far to go. Muon allows a higher one."""
        root = math.sqrt(budget.steps)
        return min(_MUON_DISTANCE / root, _MOST_MUON_RATE) if is_under_muon else self.distance / root

    def share_of_steps(self, budget: Budget) -> float:
        """A warm start's rate shrinks to its share of all the steps that the model has taken."""
        return budget.steps / (budget.steps + self.sizes.earlier_steps)

    def model_with_prior(self) -> Any:
        """The model as the workers train it, if its output starts at the classes' shares."""
        return self.model

    def row_optimizer(self) -> RowAdaGrad | None:
        """What trains any row tables."""
        return None


def power_of_two(value: float) -> float:
    return 2 ** round(math.log2(value))


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def clamp(value: float, least: int, most: int) -> int:
    return int(max(least, min(value, most)))
