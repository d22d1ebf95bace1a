"""The options of parameter averaging, and how they become its plan."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, cast

from sparktrain import checks
from sparktrain.algorithms.averaging import frequency
from sparktrain.algorithms.averaging.algorithm import PLAIN_AVERAGING, Averaging
from sparktrain.algorithms.base import AlgorithmOptions, Problem
from sparktrain.checks import Auto
from sparktrain.data.encoding.schema import Needs
from sparktrain.data.limits import MAX_WIDTH, USE_A_SERVER
from sparktrain.errors import DataError
from sparktrain.inference.trained_model import TrainedModel
from sparktrain.models.base import Model, OptimizerOfModule
from sparktrain.models.recipe import Budget
from sparktrain.optim.base import Optimizer
from sparktrain.optim.matrices import Matrices
from sparktrain.optim.muon import Muon
from sparktrain.training.options import FitOptions


@dataclass(kw_only=True)
class AveragingOptions(AlgorithmOptions[Averaging]):
    averaging_frequency: int | Auto = "auto"
    optimizer: Optimizer | OptimizerOfModule | Auto = "auto"
    outer_optimizer: Optimizer | Auto = "auto"
    average_optimizer_state: bool = True
    row_learning_rate: float | Auto = "auto"
    rollback: bool | Auto = "auto"
    prior_bias: bool | Auto = "auto"

    SETTLED = (
        "batch_size",
        "averaging_frequency",
        "optimizer",
        "outer_optimizer",
        "row_learning_rate",
        "rollback",
        "prior_bias",
    )
    FIXED = (*FitOptions.FIXED, "average_optimizer_state")
    RULES = ("optimizer", "outer_optimizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.averaging_frequency = checks.whole_number("averaging_frequency", self.averaging_frequency, auto=True)
        checks.flag("average_optimizer_state", self.average_optimizer_state)
        if not checks.is_auto(self.row_learning_rate):
            self.row_learning_rate = checks.number('row_learning_rate, unless it is "auto",', self.row_learning_rate)
        for name in (name for name in ("rollback", "prior_bias") if not checks.is_auto(getattr(self, name))):
            checks.flag(f'{name}, unless it is "auto",', getattr(self, name))
        if hasattr(self.optimizer, "param_groups"):
            from sparktrain.torch import TorchOptimizer

            self.optimizer = TorchOptimizer(cast(Any, self.optimizer))
        if callable(self.optimizer) and not isinstance(self.optimizer, type):
            raise TypeError("optimizer is a function. If it makes one of torch's, pass TorchOptimizer(function).")
        if getattr(self.outer_optimizer, "groups", None):
            raise ValueError("groups is for the workers' optimizer. Leave it out of the outer_optimizer.")
        for name in ("outer_optimizer",) if isinstance(self.optimizer, OptimizerOfModule) else self.RULES:
            if not checks.is_auto(getattr(self, name)):
                checks.instance(name, getattr(self, name), Optimizer, '"auto" or an optimizer, such as st.Adam()')
                getattr(self, name).settled(is_outer=name == "outer_optimizer")

    def users_objects(self) -> dict[str, object]:
        named = super().users_objects().items()
        return {name: own.code if isinstance(own, OptimizerOfModule) else own for name, own in named}

    def needs_for(self, model: Model, earlier: TrainedModel | None) -> Needs:
        if (
            earlier and model.is_linear and (width := earlier.signature.inputs) > MAX_WIDTH
        ):  # It is a parameter server's.
            raise DataError(
                f"The fitted model has {width:,} features, above the limit of {MAX_WIDTH:,}. {USE_A_SERVER}"
            )
        needs = model.needs
        if self.optimizer == "auto":
            model.own_optimizer()  # It may refuse.
        else:
            model.require_optimizer(self.optimizer)
        return needs

    def plan(self, problem: Problem) -> Averaging:
        recipe = problem.recipe
        batch_size = recipe.batch_size() if self.batch_size == "auto" else self.batch_size
        steps = problem.steps_per_epoch(batch_size)
        epochs = recipe.epochs(steps, batch_size) if problem.epochs == "auto" else problem.epochs
        round_steps, optimizer, outer = self.averaging_frequency, self.optimizer, self.outer_optimizer
        optimizer = problem.model.own_optimizer() or optimizer if optimizer == "auto" else optimizer
        if optimizer != "auto":
            problem.model.require_optimizer(optimizer)
        if isinstance(optimizer, OptimizerOfModule):
            optimizer = optimizer.for_fit(problem.model, steps, epochs, is_averaged=self.average_optimizer_state)
        if round_steps == "auto":
            workers, is_sparse = recipe.drifting_workers(), problem.signature.is_sparse
            round_steps = self.auto_frequency(workers, steps, epochs, batch_size, is_sparse)
            affordable = max(min(recipe.affordable_rounds(epochs) // epochs, steps), 1)  # In an epoch.
            round_steps = max(round_steps, math.ceil(steps / affordable))
        schedule, is_auto = problem.schedule(self, batch_size, epochs, round_steps), optimizer == "auto"
        budget = Budget(epochs, schedule.total_rounds, schedule.total_steps, min(round_steps, steps))
        if outer == "auto":  # The user's own rate and momentum may leave no room for more.
            outer = recipe.outer_optimizer(budget) if is_auto else PLAIN_AVERAGING
        outer = outer.settled(is_outer=True)
        rows, rate = recipe.row_optimizer(), self.row_learning_rate
        would_roll_back = is_auto and self.outer_optimizer != PLAIN_AVERAGING
        return Averaging(
            row_optimizer=rows if rows is None or rate == "auto" else replace(rows, learning_rate=rate),
            schedule=schedule,
            optimizer=recipe.optimizer(budget, outer) if optimizer == "auto" else optimizer.settled(is_outer=False),
            outer_optimizer=outer,
            average_optimizer_state=self.average_optimizer_state,
            prior_bias=is_auto if self.prior_bias == "auto" else self.prior_bias,
            rolls_back=would_roll_back if self.rollback == "auto" else self.rollback,
            matrices=problem.hidden_matrices if isinstance(outer, Muon) else Matrices(),
        )

    def auto_frequency(self, workers: int, steps: int, epochs: int, batch_size: int, is_sparse: bool) -> int:
        """It depends on what a round costs, and so on the exchange."""
        return frequency.for_spark_jobs(workers, steps, epochs)
