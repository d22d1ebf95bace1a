"""What ``"auto"`` chooses for the user's module."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

from sparktrain.models.base import named_views
from sparktrain.models.recipe import Budget, Recipe, clamp, power_of_two, two_digits
from sparktrain.optim.base import Optimizer
from sparktrain.optim.groups import ParameterGroup
from sparktrain.optim.rows import RowAdaGrad
from sparktrain.optim.sgd import SGD
from sparktrain.torch import pretraining
from sparktrain.torch.base import ModuleModel

_HIGHEST_RATE, _WORKERS_AT_THAT_RATE = 0.003, 8
_PRETRAINED_STEP, _GAIN_OF_ADAPTERS, _GAIN_OF_NEW_PARTS = 0.5, 20, 10
_HEADS_STEP, _PRETRAINED_BATCH, _MOST_PRETRAINED_EPOCHS = 0.5, 32, 3
# In multiplications of a forward pass: a round's cost for each trained weight, and what any fit may spend on rounds.
_ROUND_COST, _ALLOWANCE, _SHARE_FOR_ROUNDS = 600, 2e10, 0.05


class ModuleRecipe(Recipe):
    """A module may be pretrained, so its weights do not decay. It may be deep, so its rate is capped."""

    model: ModuleModel
    decays_weights = False
    dense_width = 0

    @cached_property
    def pretrained(self) -> pretraining.Pretraining | None:
        """What the module has learned before, unless that is so small that the usual rate cannot harm it."""
        earlier = self.sizes.earlier_parameters
        found = pretraining.of(self.model.module, {} if earlier is None else named_views(earlier, self.model.shapes))
        return found if math.sqrt(found.size) > _PRETRAINED_STEP / _HIGHEST_RATE else None

    def batch_size(self) -> int:
        """Many workers share a fine-tuning's minibatch, since it has few steps to lose."""
        least = clamp(power_of_two(_PRETRAINED_BATCH / self.sizes.workers), 4, 16)
        return self.batch_for(200, least, _PRETRAINED_BATCH) if self._is_fine_tuned else super().batch_size()

    def epochs(self, steps_per_epoch: int, batch_size: int) -> int:
        epochs = super().epochs(steps_per_epoch, batch_size)
        return min(epochs, _MOST_PRETRAINED_EPOCHS) if self._is_fine_tuned else epochs

    @property
    def _is_fine_tuned(self) -> bool:
        """A warm start keeps the minibatches and epochs that suit a network of the user's own."""
        return self.pretrained is not None and self.pretrained.size > 2**20

    def affordable_rounds(self, epochs: int) -> float:
        """A round moves the whole state, and so must have enough steps to pay for that."""
        work = self.model.products * self.sizes.places * self.sizes.rows / self.sizes.workers * epochs
        size = sum(map(math.prod, self.model.shapes.values()))
        return (_ALLOWANCE + _SHARE_FOR_ROUNDS * work) / (_ROUND_COST * max(size, 1))

    def outer_optimizer(self, budget: Budget) -> Optimizer:
        """Muon would give a pretrained matrix's faint directions as long a step as its strong ones."""
        if self._is_fine_tuned:
            momentum = self.outer_momentum(budget)
            return SGD(learning_rate=1.0, momentum=momentum, nesterov=momentum > 0)
        return super().outer_optimizer(budget)

    def optimizer(self, budget: Budget, outer: Optimizer) -> Optimizer:
        optimizer, found = super().optimizer(budget, outer), self.pretrained
        if found is None:
            return optimizer
        names, wanted = found.new_parts, _HIGHEST_RATE
        if found.is_frozen:  # Adapters learn only through the head, which is slow to start if its inputs are small.
            layer, size = self.model.last_layer or ("", math.inf)
            names = [f"{layer}.*"] if layer and not pretraining.is_adapter(layer) else []
            wanted = _HEADS_STEP / size
        gain = min(two_digits(wanted / min(self._safe_rate, _HIGHEST_RATE)), _GAIN_OF_NEW_PARTS)
        groups = [ParameterGroup(names, rate_factor=gain)] if names and gain > 1 else None
        return replace(optimizer, groups=groups, clip_norm=1.0 if self._is_fine_tuned else None)

    @property
    def _safe_rate(self) -> float:
        """Adam moves each weight by about the rate. This bounds the length of its step over all pretrained weights."""
        if (found := self.pretrained) is None:
            return math.inf
        gain = math.sqrt(min(self.sizes.workers, 2)) * (_GAIN_OF_ADAPTERS if found.is_frozen else 1)
        return two_digits(_PRETRAINED_STEP * gain / math.sqrt(found.size))

    def peak_rate(self, budget: Budget, is_under_muon: bool) -> float:
        growth = math.sqrt(max(self.sizes.workers / _WORKERS_AT_THAT_RATE, 1)) if is_under_muon else 1
        return min(super().peak_rate(budget, is_under_muon), two_digits(_HIGHEST_RATE * growth), self._safe_rate)

    def row_optimizer(self) -> RowAdaGrad | None:
        return RowAdaGrad(learning_rate=self.model.row_rate, prior=1e-10) if self.model.row_tables else None
