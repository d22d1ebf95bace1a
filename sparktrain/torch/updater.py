"""sparktrain's optimizers on tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from sparktrain.optim.adaptive import Adam, AdamW
from sparktrain.optim.base import Optimizer, Updater


class TorchGradient(NamedTuple):
    """A flat gradient, and the stretches of it that the loss reached. As in torch.optim, the rest does not move."""

    values: torch.Tensor
    stretches: list[slice]


class TorchUpdater(Updater):
    """Adam and AdamW use torch's fused kernel, which makes one pass where the plain rule makes ten."""

    def __init__(self, optimizer: Optimizer, parameters: Any, state: Any) -> None:
        self._is_fused = type(optimizer) in (Adam, AdamW)  # A subclass may have another rule.
        super().__init__(optimizer, parameters, state)
        if self._is_fused:
            adam: Any = optimizer
            # The kernel keeps moving averages, where sparktrain's Adam keeps decayed sums.
            self._units = parameters.new_tensor([[1 - adam.beta1], [1 - adam.beta2]])
            self._count = parameters.new_zeros(())
            self.state *= self._units

    def _empty_rows(self, rows: int) -> Any:
        parameters: Any = self.parameters
        return parameters.new_empty((rows - 1, 0 if self._is_fused else len(parameters)))

    def export_state(self) -> np.ndarray:
        state: Any = self.state / self._units if self._is_fused else self.state
        return state.cpu().numpy()

    def step(self, gradient: Any, rate: float, count: int) -> None:
        parts = [gradient.values[stretch] for stretch in gradient.stretches]
        if self.optimizer.clip_norm is not None and parts:
            norms = torch.stack([torch.linalg.vector_norm(part, dtype=torch.float64) for part in parts])
            factor = (self.optimizer.clip_norm / torch.linalg.vector_norm(norms)).clamp(max=1)
            for part in parts:
                part *= factor
        for stretch, part in zip(gradient.stretches, parts, strict=True):
            move = self._move_fused if self._is_fused else self._move
            move(self.parameters[stretch], part, self.state[:, stretch], rate, count)
        self._flush(self.state, count)

    def _move_fused(self, parameters: Any, gradient: Any, state: Any, rate: float, count: int) -> None:
        adam: Any = self.optimizer
        kernel = torch._fused_adamw_ if isinstance(adam, AdamW) else torch._fused_adam_
        settings = {"beta1": adam.beta1, "beta2": adam.beta2, "weight_decay": adam.weight_decay, "eps": adam.epsilon}
        tensors = [parameters], [gradient], [state[0]], [state[1]], [], [self._count.fill_(count)]  # type: ignore[var-annotated]
        kernel(*tensors, lr=rate, amsgrad=False, maximize=False, **settings)
