"""The options of parameter averaging, and how they become its plan."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sparktrain import checks
from sparktrain.algorithms.averaging import auto
from sparktrain.algorithms.averaging.algorithm import PLAIN_AVERAGING, Averaging
from sparktrain.algorithms.base import AlgorithmOptions, Problem
from sparktrain.checks import Auto
from sparktrain.data.encoding.schema import Needs
from sparktrain.data.limits import MAX_WIDTH, USE_A_SERVER
from sparktrain.errors import DataError
from sparktrain.inference.trained_model import TrainedModel
from sparktrain.models.base import Model
from sparktrain.optim.base import Optimizer
from sparktrain.optim.matrices import Matrices
from sparktrain.optim.muon import Muon
from sparktrain.training.options import FitOptions


@dataclass(kw_only=True)
class AveragingOptions(AlgorithmOptions[Averaging]):
    averaging_frequency: int | Auto = "auto"
    optimizer: Optimizer | Auto = "auto"
    outer_optimizer: Optimizer | Auto = "auto"
    average_optimizer_state: bool = True
    row_learning_rate: float | Auto = "auto"

    SETTLED = ("batch_size", "averaging_frequency", "optimizer", "outer_optimizer", "row_learning_rate")
    FIXED = (*FitOptions.FIXED, "average_optimizer_state")
    RULES = ("optimizer", "outer_optimizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.averaging_frequency = checks.whole_number("averaging_frequency", self.averaging_frequency, auto=True)
        checks.flag("average_optimizer_state", self.average_optimizer_state)
        if not checks.is_auto(self.row_learning_rate):
            self.row_learning_rate = checks.number('row_learning_rate, unless it is "auto",', self.row_learning_rate)
        for name in self.RULES:
            if not checks.is_auto(getattr(self, name)):
                checks.instance(name, getattr(self, name), Optimizer, '"auto" or an optimizer, such as st.Adam()')
                getattr(self, name).settled(is_outer=name == "outer_optimizer")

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
        return needs

    def plan(self, problem: Problem) -> Averaging:
        batch_size = auto.batch_size(problem) if self.batch_size == "auto" else self.batch_size
        steps = problem.steps_per_epoch(batch_size)
        epochs = auto.epochs(problem, steps, batch_size) if problem.epochs == "auto" else problem.epochs
        frequency, optimizer, outer = self.averaging_frequency, self.optimizer, self.outer_optimizer
        optimizer = problem.model.own_optimizer() or optimizer if optimizer == "auto" else optimizer
        if frequency == "auto":
            workers, is_sparse = auto.workers_for_rounds(problem), problem.signature.is_sparse
            frequency = self.auto_frequency(workers, steps, epochs, batch_size, is_sparse)
        schedule = problem.schedule(self, batch_size, epochs, frequency)
        if outer == "auto":  # The user's own rate and momentum may leave no room for more.
            outer = auto.outer_optimizer(problem, schedule) if optimizer == "auto" else PLAIN_AVERAGING
        outer = outer.settled(is_outer=True)
        rows, rate = auto.row_optimizer(problem), self.row_learning_rate
        return Averaging(
            row_optimizer=rows if rows is None or rate == "auto" else replace(rows, learning_rate=rate),
            schedule=schedule,
            optimizer=auto.optimizer(problem, schedule, outer)
            if optimizer == "auto"
            else optimizer.settled(is_outer=False),
            outer_optimizer=outer,
            average_optimizer_state=self.average_optimizer_state,
            starts_at_prior=optimizer == "auto",
            is_guarded=optimizer == "auto" and self.outer_optimizer != PLAIN_AVERAGING,
            matrices=problem.hidden_matrices if isinstance(outer, Muon) else Matrices(),
        )

    def auto_frequency(self, workers: int, steps: int, epochs: int, batch_size: int, is_sparse: bool) -> int:
        """It depends on what a round costs, and so on the exchange."""
        return auto.averaging_frequency(workers, steps, epochs)
