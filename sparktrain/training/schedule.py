"""Which rows are trained in which round. It is the same for every algorithm and every exchange."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple


class Round(NamedTuple):
    """The steps from ``start`` up to ``stop`` of an epoch. Rounds and epochs count from 1."""

    number: int
    epoch: int
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """All workers take ``steps_per_epoch`` steps, on minibatches in proportion to their shards."""

    rows: int  # Trained on in one epoch.
    epochs: int
    batch_size: int
    steps_per_epoch: int
    steps_per_round: int
    shuffle_limit: int
    train_ratio: float
    seed: int

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def rounds_per_epoch(self) -> int:
        return math.ceil(self.steps_per_epoch / self.steps_per_round)

    @property
    def total_rounds(self) -> int:
        return self.epochs * self.rounds_per_epoch

    def rounds(self, epoch: int) -> list[Round]:
        starts = range(0, self.steps_per_epoch, self.steps_per_round)
        return [
            Round(number, epoch, start, min(start + self.steps_per_round, self.steps_per_epoch))
            for number, start in enumerate(starts, start=(epoch - 1) * self.rounds_per_epoch + 1)
        ]

    def steps_before(self, round: Round) -> int:
        return (round.epoch - 1) * self.steps_per_epoch + round.start
