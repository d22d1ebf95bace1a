"""sparktrain's optimizers on tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch

from sparktrain.optim.adaptive import Adam, AdamW
from sparktrain.optim.base import Optimizer, Updater
from sparktrain.optim.groups import GroupSettings, settings_of
from sparktrain.optim.matrices import Matrices
from sparktrain.torch.devices import to_array

# A flat tensor for each parameter that the loss reached, by name. As in torch.optim, the others do not move.
TorchGradient = dict[str, torch.Tensor]


def clip(parts: Sequence[torch.Tensor], most: float | None) -> None:
    """Scale the parts down in place, if their joint norm is above ``most``. It does not wait for a GPU."""
    if most is None or not parts:
        return
    # Squares that overflow float32 are just when clipping matters most. A CPU is slow in float64, but can look first.
    norm = torch.nn.utils.get_total_norm(parts) if parts[0].is_cpu else None
    if norm is None or norm.isinf():
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(parts), 2, dtype=torch.float64)))
    if not (norm.is_cpu and norm <= most):
        torch._foreach_mul_(list(parts), (most / norm).clamp(max=1).float())


class TorchUpdater(Updater):
    """Applies an optimizer to tensors. Adam and AdamW use torch's fused kernel, which makes one pass and not ten."""

    parameters: Any  # Tensors, where the rules that they are passed to are written for NumPy's arrays.
    state: Any
    _scratch: Any

    def __init__(
        self, optimizer: Optimizer, parameters: Any, state: Any, spans: Mapping[str, slice], matrices: Matrices
    ) -> None:
        is_own = type(optimizer).__module__.startswith("sparktrain.")  # A user's subclass may have another rule.
        self._adam = optimizer if isinstance(optimizer, Adam) and is_own else None
        super().__init__(optimizer, parameters, state, matrices)
        self._spans = spans
        self._settings = {name: settings_of(name, optimizer.groups or (), optimizer.weight_decay) for name in spans}
        if self._adam:
            # The kernel keeps moving averages, where sparktrain's Adam keeps decayed sums.
            self._units = parameters.new_tensor([[1 - self._adam.beta1], [1 - self._adam.beta2]])
            self._count = parameters.new_zeros(())
            self._views = {name: (parameters[span], *state[:, span]) for name, span in spans.items()}
            self.state *= self._units
        else:
            decays = {settings.weight_decay for settings in self._settings.values()} - {optimizer.weight_decay}
            self._rules = {decay: replace(optimizer, weight_decay=decay) for decay in decays}

    def _empty_rows(self, rows: int) -> Any:
        return self.parameters.new_empty((rows, 0 if self._adam else len(self.parameters)))

    def export_state(self) -> np.ndarray:
        state = to_array(self.state)  # NumPy fills a large new array faster than torch does, as it takes huge pages.
        return state / to_array(self._units) if self._adam else state

    def step(self, gradient: Any, rate: float, count: int) -> None:
        clip(list(gradient.values()), self.optimizer.clip_norm)
        if self._adam:
            self._step_adam(self._adam, gradient, rate, count)
        else:
            self._step_runs(gradient, rate, count)
        self._flush(self.state, count)

    def _step_adam(self, adam: Adam, gradient: TorchGradient, rate: float, count: int) -> None:
        kernel: Callable[..., None] = torch._fused_adamw_ if isinstance(adam, AdamW) else torch._fused_adam_
        common = {"beta1": adam.beta1, "beta2": adam.beta2, "eps": adam.epsilon_at(count)}
        by_settings: dict[GroupSettings, list[str]] = defaultdict(list)
        for name in gradient:
            by_settings[self._settings[name]].append(name)
        self._count.fill_(count)
        for (factor, decay), names in by_settings.items():
            parameters, first, second = zip(*map(self._views.__getitem__, names), strict=True)
            tensors: Any = parameters, [gradient[name] for name in names], first, second, [], [self._count] * len(names)
            kernel(*tensors, lr=rate * factor, weight_decay=decay, amsgrad=False, maximize=False, **common)

    def _step_runs(self, gradient: TorchGradient, rate: float, count: int) -> None:
        """Move each run of neighbouring parameters that were reached, and have the same settings, as one vector."""
        for settings, run in groupby(self._spans, lambda name: self._settings[name] if name in gradient else None):
            if settings is not None:
                names = list(run)
                span = slice(self._spans[names[0]].start, self._spans[names[-1]].stop)
                flat: Any = torch.cat([gradient[name] for name in names], out=self._scratch[2, span])
                rule = self._rules.get(settings.weight_decay, self.optimizer)
                matrices, own_rate = self._matrices.within([span.start], [len(flat)]), rate * settings.rate_factor
                self._move(rule, matrices, self.parameters[span], flat, self.state[:, span], own_rate, count)
