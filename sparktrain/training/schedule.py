"""The plan of a fit: every option settled, and the epochs cut into rounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparktrain.algorithms.averaging import auto
from sparktrain.checks import Auto
from sparktrain.data.loader.base import rows_in_a_pass
from sparktrain.models.base import Model
from sparktrain.optim.base import Optimizer
from sparktrain.optim.schedules import rate_at
from sparktrain.optim.sgd import SGD
from sparktrain.training.options import TrainingOptions


class Round(NamedTuple):
    """The steps from ``start`` up to ``stop`` of an epoch. Rounds and epochs count from 1."""

    number: int
    epoch: int
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All workers take ``steps_per_epoch`` steps, on minibatches in proportion to their shards."""

    rows: int  # Trained on in one epoch.
    epochs: int
    batch_size: int
    steps_per_epoch: int
    averaging_frequency: int
    optimizer: Optimizer
    outer_optimizer: Optimizer
    average_optimizer_state: bool
    shuffle_limit: int
    train_ratio: float
    seed: int

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def rounds_per_epoch(self) -> int:
        return math.ceil(self.steps_per_epoch / self.averaging_frequency)

    @property
    def total_rounds(self) -> int:
        return self.epochs * self.rounds_per_epoch

    @property
    def averaged_slots(self) -> int:
        """How many values of the optimizer's state travel with each parameter."""
        return self.optimizer.slots if self.average_optimizer_state else 0

    def rounds(self, epoch: int) -> list[Round]:
        starts = range(0, self.steps_per_epoch, self.averaging_frequency)
        return [
            Round(number, epoch, start, min(start + self.averaging_frequency, self.steps_per_epoch))
            for number, start in enumerate(starts, start=(epoch - 1) * self.rounds_per_epoch + 1)
        ]

    def steps_before(self, round: Round) -> int:
        return (round.epoch - 1) * self.steps_per_epoch + round.start

    def settings(self) -> dict[str, Any]:
        """What ``fitted.config`` shows."""
        return dict(vars(self))

    def round_settings(self, round: Round) -> dict[str, Any]:
        return {"learning_rate": rate_at(self.optimizer.learning_rate, self.steps_before(round), self.total_steps)}

    def loader_options(self, worker: int) -> dict[str, Any]:
        shared = {"shuffle_limit": self.shuffle_limit, "train_ratio": self.train_ratio, "seed": self.seed}
        return {**shared, "steps": self.steps_per_epoch, "worker": worker}


def make_plan(
    options: TrainingOptions,
    model: Model,
    shard_rows: Sequence[int],
    epochs: int | Auto,
    *,
    is_sparse: bool = False,
    flags: int = 0,
    earlier_steps: int = 0,
) -> Plan:
    """Settle each ``"auto"`` from sizes alone. Empty shards play no part. ``flags`` counts categories and tokens."""
    workers = sum(rows > 0 for rows in shard_rows)
    rows = sum(rows_in_a_pass(each, options.train_ratio) for each in shard_rows)
    batch_size = auto.batch_size(model, rows / workers) if options.batch_size == "auto" else options.batch_size
    steps = math.ceil(rows / (workers * batch_size))
    epochs = auto.epochs(model, steps, rows, flags) if epochs == "auto" else epochs
    frequency, optimizer, outer = options.averaging_frequency, options.optimizer, options.outer_optimizer
    if frequency == "auto":
        frequency = options.auto_frequency(workers, steps, epochs, batch_size, is_sparse)
    if outer == "auto":  # The user's own rate and momentum may leave no room for more.
        rounds = epochs * math.ceil(steps / frequency)
        outer = auto.outer_optimizer(workers, rounds) if optimizer == "auto" else SGD(learning_rate=1.0)
    if optimizer == "auto":
        sizes = {"rows": rows, "steps": steps * epochs, "epochs": epochs, "round_steps": min(frequency, steps)}
        optimizer = auto.optimizer(model, outer, **sizes, is_sparse=is_sparse, earlier_steps=earlier_steps)
    return Plan(
        rows=rows,
        epochs=epochs,
        batch_size=batch_size,
        steps_per_epoch=steps,
        averaging_frequency=frequency,
        optimizer=optimizer,
        outer_optimizer=outer,
        average_optimizer_state=options.average_optimizer_state,
        shuffle_limit=options.shuffle_limit,
        train_ratio=options.train_ratio,
        seed=options.seed,
    )
