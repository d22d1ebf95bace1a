"""A ``torch.optim`` optimizer as the workers run it, with its state in the rows of one array."""

from __future__ import annotations

import copy
import inspect
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from sparktrain.optim.base import Optimizer, Step, Updater
from sparktrain.torch.devices import to_array
from sparktrain.torch.optim.updater import clip

_STEP = "step"  # The key of a parameter's count of steps, in every optimizer of torch's.
Key = tuple[int, str, int | None]  # A group, one of its settings, and any place in that.


@dataclass(frozen=True, eq=False)
class Settings:
    """The groups' settings at every step. ``values`` has a row for each interval, and a column for each key."""

    groups: Sequence[Mapping[str, Any]]
    keys: Sequence[Key]
    values: np.ndarray
    interval: int

    @classmethod
    def of(cls, groups: Sequence[Mapping[str, Any]], keys: list[Key], values: np.ndarray, interval: int) -> Settings:
        """Keep the rates, and whatever else changes."""
        kept = [at for at, key in enumerate(keys) if key[1] == "lr" or np.ptp(values[:, at])]
        return cls(groups, [keys[at] for at in kept], values[:, kept], interval)

    def _row(self, step: int) -> list[float]:
        return self.values[min(step // self.interval, len(self.values) - 1)].tolist()

    def first_rate(self, step: int, total_steps: int) -> float:
        return self._row(step)[0] if self.keys else 0.0

    def apply(self, groups: Sequence[dict[str, Any]], step: int, rate_factor: float) -> None:
        for (number, key, place), value in zip(self.keys, self._row(step), strict=True):
            group = groups[number]
            if place is None:
                group[key] = value * rate_factor if key == "lr" else value
            else:
                group[key] = (*group[key][:place], value, *group[key][place + 1 :])


def plain_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The settings that a subclass keeps beside its groups."""
    kinds = bool, int, float, str, tuple
    return {name: value for name, value in vars(optimizer).items() if name[0] != "_" and isinstance(value, kinds)}


@dataclass(frozen=True, kw_only=True, eq=False)
class TorchRule(Optimizer):
    """What a ``TorchOptimizer`` becomes for one fit. Its ``learning_rate`` only reports the first group's."""

    kind: type[torch.optim.Optimizer]
    attributes: Mapping[str, Any]  # What it was constructed with.
    names: Sequence[Sequence[str]]  # Of each group's parameters.
    settings: Settings
    # For each slot, what a parameter of each group holds in it until its first step, if it has that slot.
    first_values: Mapping[str, Mapping[int, float]] = field(default_factory=dict)

    @property
    def __name__(self) -> str:  # What ``fitted.config`` shows.
        return self.kind.__name__

    @property
    def slots(self) -> int:
        return len(self.first_values)

    @property
    def identity(self) -> Mapping[str, object]:
        described = repr((self.names, self.settings.groups)).encode() + self.settings.values.astype("f4").tobytes()
        return {"the optimizer": self.kind.__name__, "the checksum of its groups and rates": zlib.crc32(described)}

    def direction(self, gradient: np.ndarray, state: np.ndarray, step: Step) -> None:
        raise TypeError(f"{self.kind.__name__} steps a module's own parameters, and no flat vector.")

    def built(self, parameters: Mapping[str, torch.Tensor]) -> torch.optim.Optimizer:
        pairs = zip(copy.deepcopy(self.settings.groups), self.names, strict=True)
        groups = [{**group, "params": [parameters[name] for name in names]} for group, names in pairs]
        for group in groups:
            group.pop("param_names", None)
        accepted = inspect.signature(self.kind).parameters
        optimizer = self.kind(groups, **{name: value for name, value in self.attributes.items() if name in accepted})
        vars(optimizer).update({name: value for name, value in self.attributes.items() if name in vars(optimizer)})
        return optimizer

    def tried(self, module: nn.Module) -> dict[str, dict[int, float]] | None:
        """Step a copy on small zeros, and return its ``first_values``, or ``None`` if its state is of another form."""
        shapes = {name: module.get_parameter(name).shape for names in self.names for name in names}
        zeros = {name: nn.Parameter(torch.zeros([min(size, 2) for size in shape])) for name, shape in shapes.items()}
        for weights in zeros.values():
            weights.grad = torch.zeros_like(weights)

        def outside_the_state() -> str:
            groups = [{**group, "params": None} for group in optimizer.param_groups]
            return repr((groups, plain_attributes(optimizer)))

        try:
            optimizer = self.built(zeros)
            self.settings.apply(optimizer.param_groups, 0, 1.0)
            before = outside_the_state()
            optimizer.step()
        except Exception as error:
            raise ValueError(
                f"{self.kind.__name__} failed on a step with dense gradients and no closure: {error}. Use another."
            ) from error
        slots: dict[str, dict[int, float]] = {}
        for number, group in enumerate(optimizer.param_groups):
            for weights in group["params"]:
                for key, value in optimizer.state[weights].items():
                    if isinstance(value, torch.Tensor) and value.shape == weights.shape and key != _STEP:
                        slots.setdefault(key, {})[number] = float(value.flatten()[:1].nan_to_num().sum())
                    elif key != _STEP and value is not None:
                        return None
        has_only_counts = not slots and any(optimizer.state.values())
        return None if has_only_counts or outside_the_state() != before else slots


class RuleUpdater(Updater):
    """Runs the optimizer on a network's parameters, whose gradients are where ``backward`` left them."""

    state: Any  # A tensor.

    def __init__(
        self,
        rule: TorchRule,
        parameters: Mapping[str, torch.Tensor],
        spans: Mapping[str, slice],
        state: Any,
        *,
        is_first: bool,
    ) -> None:
        self.optimizer, self.state, self._rule = rule, state, rule
        self._live = rule.built(parameters)
        self._owned = [
            (number, parameters[name], spans[name]) for number, names in enumerate(rule.names) for name in names
        ]
        self._is_counted = is_first
        for number, weights, span in self._owned:
            for row, (key, first) in zip(state, rule.first_values.items(), strict=True):
                if number in first and is_first:  # The optimizer makes its own state, which ``export_state`` copies.
                    row[span] = first[number]
                elif number in first:
                    self._live.state[weights][key] = row[span].view_as(weights)

    def export_state(self) -> np.ndarray:
        for _, weights, span in self._owned:
            for row, key in zip(self.state, self._rule.first_values, strict=True):
                own = self._live.state.get(weights, {}).get(key)
                if own is not None and own.data_ptr() != row[span].data_ptr():
                    row[span] = own.reshape(-1)
        return to_array(self.state)

    def step_at(self, gradient: Any, step: int, total_steps: int, rate_scale: float, count: int) -> None:
        if not self._is_counted:
            self._count_from(count - 1)
        clip(list(gradient.values()), self._rule.clip_norm)
        self._rule.settings.apply(self._live.param_groups, step, rate_scale)
        self._live.step()

    def _count_from(self, steps: int) -> None:
        """Give each parameter's state its count of steps, where torch wants it: a fused kernel's is on the device."""
        for number, weights, _ in self._owned:
            group = self._live.param_groups[number]
            device = weights.device if group.get("fused") or group.get("capturable") else None
            self._live.state[weights][_STEP] = torch.tensor(float(steps), device=device)
        self._is_counted = True
