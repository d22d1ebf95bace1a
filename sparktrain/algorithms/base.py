"""What every algorithm has: options that the user sets, and a plan in which each ``"auto"`` is settled."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from sparktrain.checks import Auto
from sparktrain.data.encoding.schema import Needs
from sparktrain.data.heads.base import Head
from sparktrain.data.heads.losses.classification import logits_of
from sparktrain.inference.trained_model import TrainedModel
from sparktrain.models.base import Model
from sparktrain.models.change import Change
from sparktrain.models.recipe import Recipe
from sparktrain.models.signature import Signature
from sparktrain.optim.base import Optimizer
from sparktrain.optim.matrices import Matrices
from sparktrain.optim.rows import RowAdaGrad
from sparktrain.training.observers.hooks import TrainingHook
from sparktrain.training.observers.listeners import TrainingListener
from sparktrain.training.options import FitOptions
from sparktrain.training.schedule import Round, Schedule
from sparktrain.training.state import State
from sparktrain.training.worker import Job


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem:
    """All that an algorithm is planned from. It holds sizes and no timings, so that a seed reproduces the model."""

    model: Model
    signature: Signature
    rows: int  # Trained on in one epoch.
    workers: int = 1  # Those that have rows.
    epochs: int | Auto = "auto"
    flags: int = 0  # The categories and tokens among the features.
    places: float = 1.0
    class_shares: np.ndarray | None = None
    earlier: TrainedModel | None = None  # For a warm start.
    change: Change | None = None  # The same.

    @cached_property
    def recipe(self) -> Recipe:
        return self.model.recipe(self.model, self)

    @property
    def earlier_steps(self) -> int:
        if not self.earlier or (self.change and self.change.is_major):
            return 0
        return max(self.earlier.state.updater_steps, sum(record["steps"] for record in self.earlier.rounds))

    @property
    def earlier_parameters(self) -> np.ndarray | None:
        return self.earlier.state.parameters if self.earlier else None

    def steps_per_epoch(self, batch_size: int) -> int:
        return math.ceil(self.rows / (self.workers * batch_size))

    def schedule(self, options: FitOptions, batch_size: int, epochs: int, steps_per_round: int) -> Schedule:
        return Schedule(
            rows=self.rows,
            epochs=epochs,
            batch_size=batch_size,
            steps_per_epoch=self.steps_per_epoch(batch_size),
            steps_per_round=steps_per_round,
            shuffle_limit=options.shuffle_limit,
            train_ratio=options.train_ratio,
            seed=options.seed,
        )

    @cached_property
    def hidden_matrices(self) -> Matrices:
        return self.model.on_cpu().build(self.signature).hidden_matrices

    @property
    def prior_bias(self) -> np.ndarray | None:
        """Where an automatic rule starts the output, as it has too few steps to walk out to a rare class's odds."""
        return logits_of(self.class_shares) if self.class_shares is not None and self.model.ends_in_log_odds else None


@dataclass(frozen=True, kw_only=True, eq=False)
class Algorithm(ABC):
    schedule: Schedule
    optimizer: Optimizer | None = None  # The workers' own. Without one, they hand their gradients on.
    average_optimizer_state: bool = False
    row_optimizer: RowAdaGrad | None = None
    prior_bias: bool = False

    def job(
        self,
        problem: Problem,
        *,
        run_id: str,
        labels: Mapping[str, Head],
        hooks: Sequence[TrainingHook] = (),
        listeners: Sequence[TrainingListener] = (),
    ) -> Job:
        return Job(
            run_id=run_id,
            model=problem.recipe.model_with_prior() if self.prior_bias else problem.model,
            signature=problem.signature,
            labels=labels,
            schedule=self.schedule,
            optimizer=self.optimizer,
            sends_optimizer_state=self.average_optimizer_state,
            row_optimizer=self.row_optimizer,
            hooks=hooks,
            listeners=listeners,
        )

    @abstractmethod
    def first_state(self, problem: Problem) -> State: ...

    @abstractmethod
    def settings(self) -> Mapping[str, object]:
        """What ``fitted.config`` shows."""

    def round_settings(self, round: Round) -> Mapping[str, float]:
        """What ``fitted.rounds`` shows."""
        return {}

    def doubt_of_shards(self, counts: np.ndarray, rounds: Sequence[Mapping[str, float]]) -> str | None:
        """A warning, if the shards' rows by class or the rounds so far show differences that cost accuracy."""
        return None


A = TypeVar("A", bound=Algorithm)


@dataclass(kw_only=True)
class AlgorithmOptions(FitOptions, ABC, Generic[A]):
    @abstractmethod
    def needs_for(self, model: Model, earlier: TrainedModel | None) -> Needs:
        """What the encoder must supply. It refuses a model that the algorithm cannot train."""

    @abstractmethod
    def plan(self, problem: Problem) -> A: ...
