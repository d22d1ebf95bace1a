"""A regression's loss that is the user's own function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sparktrain.data.heads.losses.base import Objective
from sparktrain.randomness import generator
from sparktrain.serialization import NOT_STORED, storable

LossFunction = Callable[[np.ndarray, np.ndarray], tuple[Any, Any]]
_STEP, _TOLERANCE = 1e-3, 0.02  # The step is in normalized units, and long enough for a function in float32.
_MOST_SHARE_AT_KINKS = 0.05


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class OwnLoss(Objective):
    """The function works in the targets' own units. A saved model keeps only its name."""

    function_name: str
    function: LossFunction | None = field(default=None, metadata=NOT_STORED, repr=False)
    centres: np.ndarray | None = field(default=None, repr=False)  # The targets that are normalized to 0.
    scale: float | None = field(default=None, repr=False)  # It makes the derivatives as large as the squared error's.

    name = "own"

    @classmethod
    def of(cls, function: LossFunction) -> OwnLoss:
        return cls(function_name=getattr(function, "__name__", type(function).__name__), function=function)

    def __call__(self, outputs: np.ndarray, labels: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert self.centres is not None and self.scale is not None
        sizes = np.maximum(np.abs(self.centres), units) * np.finfo(labels.dtype).eps * 4
        targets = labels.reshape(outputs.shape) * units + self.centres
        targets = np.where(np.abs(targets - np.rint(targets)) <= sizes, np.rint(targets), targets)  # A zero stays one.
        losses, derivatives = self._called(targets, outputs * units + self.centres)
        return losses, (derivatives * (units / self.scale)).astype(outputs.dtype)

    def _called(self, targets: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.function is None:
            raise ValueError(
                f"The model's loss is your own function {self.function_name}, and a saved model holds no code. It "
                "predicts without that. To evaluate or train it, open it with st.load(path, loss=the_function)."
            )
        shape = outputs.shape if outputs.shape[1] > 1 else (len(outputs),)
        found = self.function(targets.reshape(shape).copy(), outputs.reshape(shape).copy())
        shapes = [np.shape(part) for part in found] if isinstance(found, tuple | list) else np.shape(found)
        if shapes not in ([(len(outputs),), shape], [shape, shape]):
            raise ValueError(
                f"The loss {self.function_name} gave the shape {shapes} for outputs of the shape {shape}. It must "
                "return a pair: each row's loss, and the derivative of that by each output."
            )
        losses, derivatives = (np.asarray(part, np.float64).reshape(len(outputs), -1) for part in found)
        return losses.sum(axis=1), derivatives

    @np.errstate(all="ignore")
    def fitted(self, targets: np.ndarray, centres: np.ndarray, units: np.ndarray) -> OwnLoss:
        """Check the derivatives where the outputs start and where they should end, and measure their size."""
        shifts = generator(0, "own loss").uniform(-0.3, 0.3, (2, *targets.shape)) * units
        lowest, highest = (targets.min(axis=0) + centres) / 2, (targets.max(axis=0) + centres) / 2
        is_inside = (lowest < centres) & (centres < highest)
        first = np.where(is_inside, np.clip(centres + shifts[0], lowest, highest), centres + shifts[0])
        losses, derivatives = self._called(targets, first)
        for row in np.flatnonzero(~(np.isfinite(losses) & np.isfinite(derivatives).all(axis=1)))[:1]:
            raise ValueError(
                f"The loss {self.function_name} is not finite for the label {targets[row, 0]:g} and the output "
                f"{first[row, 0]:g}. The outputs are predictions in the label's own units, and start near its mean. "
                'Make it finite for all of them, or pass normalize_target="none" for outputs that start near 0.'
            )
        for outputs in (first, targets + shifts[1]):
            self._require_true_derivatives(targets, outputs, units)
        scale = float(np.linalg.norm(derivatives * units) / np.linalg.norm(2 * (first - targets) / units / len(units)))
        return replace(self, centres=centres, scale=self.scale or scale or 1.0)

    def _require_true_derivatives(self, targets: np.ndarray, outputs: np.ndarray, units: np.ndarray) -> None:
        given = self._called(targets, outputs)[1]
        for target, step in enumerate(np.diag(units * _STEP)):
            ahead, behind = (self._called(targets, outputs + sign * step)[0] for sign in (1, -1))
            found, own = (ahead - behind) / (2 * step[target]), given[:, target]
            errors = np.nan_to_num(np.abs(own - found) / (np.abs(found) + np.nanmedian(np.abs(found)) / 10))
            if np.mean(errors > _TOLERANCE) > _MOST_SHARE_AT_KINKS:
                row = errors.argmax()
                raise ValueError(
                    f"The loss {self.function_name} gives the derivative {own[row]:.6g} for the label "
                    f"{targets[row, target]:g} and the output {outputs[row, target]:g}, but its losses change at the "
                    f"rate {found[row]:.6g} there. Return the derivative of each row's own loss by its output."
                )
