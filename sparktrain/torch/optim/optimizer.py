"""``TorchOptimizer``: the user's ``torch.optim`` optimizer and scheduler, as the workers' optimizer."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler

from sparktrain import checks
from sparktrain.models.base import Model, OptimizerOfModule
from sparktrain.torch import modules
from sparktrain.torch.base import ModuleModel
from sparktrain.torch.optim.rule import Settings, TorchRule, plain_attributes

_OF_STEPS = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


class TorchOptimizer(OptimizerOfModule):
    """A ``torch.optim`` optimizer with its parameter groups, as a master's ``optimizer``. The workers run copies of it.

    Args:
        optimizer: One that was made of the module's parameters, or a function that makes one from the module.
        scheduler: A scheduler of that optimizer, or a function that makes one from the optimizer. A function with a
            second parameter also gets the number of the fit's steps, or of its epochs.
        interval: Whether the scheduler advances after each ``"step"`` or each ``"epoch"``. For a function of two
            parameters, ``OneCycleLR`` and ``CyclicLR``, it is ``"step"`` by default.
        clip_norm: Scale the gradient down whenever its Euclidean norm over all trained parameters is above this.

    Example:
        >>> from torch import nn, optim
        >>> from sparktrain.torch import TorchModel, TorchOptimizer
        >>> module = nn.Linear(1, 2)
        >>> def one_cycle(optimizer, steps):
        ...     return optim.lr_scheduler.OneCycleLR(optimizer, 0.3, steps)
        >>> optimizer = TorchOptimizer(optim.AdamW(module.parameters()), scheduler=one_cycle)
        >>> rows = {"x": [1, 2, 8, 9] * 25, "label": ["low", "low", "high", "high"] * 25}
        >>> fitted = st.ParallelWrapper(num_workers=2, optimizer=optimizer).fit(TorchModel(module), rows, epochs=10)
        >>> fitted.predict({"x": [1, 9]}).tolist()
        ['low', 'high']
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Callable[[nn.Module], torch.optim.Optimizer],
        *,
        scheduler: lr_scheduler.LRScheduler | Callable[..., lr_scheduler.LRScheduler] | None = None,
        interval: str | None = None,
        clip_norm: float | None = None,
    ) -> None:
        if isinstance(optimizer, torch.optim.Optimizer):
            _require_unused(optimizer, has_scheduler=scheduler is not None)
        elif isinstance(optimizer, type) or not callable(optimizer):
            raise TypeError(
                f"optimizer must be one of torch.optim's, or a function such as lambda module: "
                f"torch.optim.AdamW(module.parameters()), but it is {optimizer!r:.80}."
            )
        if not (scheduler is None or callable(scheduler) or getattr(scheduler, "optimizer", None) is optimizer):
            raise ValueError("scheduler is not that optimizer's. Pass its own, or a function that makes one from it.")
        self._takes_total = callable(scheduler) and _required_parameters(scheduler) == 2
        if self._takes_total and str(getattr(scheduler, "__module__", "")).startswith(("torch.", "transformers.")):
            raise TypeError(
                "The scheduler's second parameter may not be the number of steps. Give it its value in a function, "
                "such as scheduler=lambda optimizer, steps: CosineAnnealingLR(optimizer, steps)."
            )
        if scheduler is not None and interval is None and not (self._takes_total or isinstance(scheduler, _OF_STEPS)):
            raise ValueError('A scheduler may count steps or epochs. Pass interval="step" or interval="epoch".')
        self._optimizer, self._scheduler = optimizer, scheduler
        self.interval = checks.one_of("interval", interval or "step", ["step", "epoch"])
        self.clip_norm = clip_norm if clip_norm is None else checks.number("clip_norm", clip_norm, "(0, inf)")

    @property
    def code(self) -> object:
        return type(self._optimizer) if isinstance(self._optimizer, torch.optim.Optimizer) else self._optimizer

    def for_fit(self, model: Model, steps_per_epoch: int, epochs: int, *, is_averaged: bool) -> TorchRule:
        assert isinstance(model, ModuleModel)
        given = self._optimizer if isinstance(self._optimizer, torch.optim.Optimizer) else self._optimizer(model.module)
        checks.instance("What the optimizer's function returns", given, torch.optim.Optimizer, "a torch optimizer")
        _require_unused(given, has_scheduler=self._scheduler is not None)
        interval = steps_per_epoch if self.interval == "epoch" else 1
        settings = self._settings(given, epochs * steps_per_epoch // interval, interval)
        rule = TorchRule(
            kind=type(given),
            attributes={**plain_attributes(given), **given.defaults},
            names=_names(given, model),
            settings=settings,
            learning_rate=settings.first_rate,
            clip_norm=self.clip_norm,
        )
        slots = rule.tried(model.module)
        if slots is None and is_averaged:
            raise ValueError(
                f"{rule.kind.__name__} keeps a state that is not a value for each weight, so the workers cannot "
                "average it. Pass average_optimizer_state=False to restart it in each round, or use another optimizer."
            )
        return replace(rule, first_values=slots or {})

    def _settings(self, given: torch.optim.Optimizer, total: int, interval: int) -> Settings:
        """Run a copy of the scheduler through the whole fit, so that a worker can start at any step."""
        memo: dict[int, Any] = {id(weights): weights for group in given.param_groups for weights in group["params"]}
        optimizer, scheduler = copy.deepcopy(given, memo), self._scheduler
        first, values = _numbers(optimizer), list[list[float]]()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # The copy of the optimizer takes no steps.
            if callable(scheduler):
                scheduler = scheduler(optimizer, *[total] * self._takes_total)
            else:
                scheduler = copy.deepcopy(scheduler, memo)
            if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
                raise ValueError("ReduceLROnPlateau needs a metric, which workers lack. Use a schedule of steps.")
            if self._scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
                raise ValueError("The scheduler's function must return a scheduler of the optimizer that it is given.")
            for number in range(total if scheduler else 1):
                try:
                    if scheduler and number:
                        scheduler.step()
                except Exception as error:
                    raise ValueError(
                        f"The scheduler failed after {number:,} of the fit's {total:,} {self.interval}s: {error} To "
                        "give it their number, pass scheduler=lambda optimizer, total: ... in its place."
                    ) from error
                now = _numbers(optimizer)
                values.append([now[key] for key in first])
        groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        return Settings.of(groups, list(first), np.array(values), interval)

    def __repr__(self) -> str:
        return f"TorchOptimizer({getattr(self._optimizer, '__name__', type(self._optimizer).__name__)})"


def _required_parameters(function: Callable[..., object]) -> int:
    return sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in inspect.signature(function).parameters.values()
    )


def _numbers(optimizer: torch.optim.Optimizer) -> dict[tuple[int, str, int | None], float]:
    """All that a scheduler can change, by the group, the setting and any place in it."""
    found: dict[tuple[int, str, int | None], float] = {}
    for number, group in enumerate(optimizer.param_groups):
        for key in (key for key in ("lr", "momentum", "weight_decay") if group.get(key) is not None):
            found[number, key, None] = float(group[key])
        found |= {(number, "betas", place): float(beta) for place, beta in enumerate(group.get("betas", ()))}
    return found


def _require_unused(optimizer: torch.optim.Optimizer, *, has_scheduler: bool) -> None:
    name = type(optimizer).__name__
    if any(state and state.get("step", 1) for state in optimizer.state.values()):
        raise ValueError(f"This {name} has taken steps already, and the workers would lose its state. Make a new one.")
    if not has_scheduler and "initial_lr" in optimizer.param_groups[0]:
        raise ValueError(f"This {name} has a scheduler. Pass both, as TorchOptimizer(optimizer, scheduler=...).")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise ValueError(f"This {name} has hooks, which its copies would not run. Use an st.TrainingHook.")


def _names(optimizer: torch.optim.Optimizer, model: ModuleModel) -> list[list[str]]:
    """Each group's parameters by name. Frozen ones are left out, as torch skips them."""
    names, trained = model.names_by_id(), modules.trained_parameters(model.module)
    if any(id(weights) not in names for group in optimizer.param_groups for weights in group["params"]):
        raise ValueError(
            "The optimizer has parameters that are not those of the module that trains. Make it from that very module, "
            "or pass a function: TorchOptimizer(lambda module: torch.optim.AdamW(module.parameters()))."
        )
    groups = [[names[id(weights)] for weights in group["params"]] for group in optimizer.param_groups]
    for name in (name for group in groups for name in group if name in (model.row_tables or ())):
        raise ValueError(
            f"The optimizer has {name}, a sparse embedding that trains as a row table by its own rule. Leave it out of "
            "the optimizer, or build it with sparse=False."
        )
    return [[name for name in group if name in trained] for group in groups]
