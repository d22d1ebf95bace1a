"""What the built-in regressions share: the choice of a loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparktrain.data.encoding.schema import Needs
from sparktrain.data.heads.losses.base import Objective
from sparktrain.data.heads.losses.kinds import objective_for
from sparktrain.data.heads.losses.own import LossFunction, OwnLoss
from sparktrain.models.base import Model


@dataclass(frozen=True, kw_only=True)
class Regression(Model):
    loss: str | LossFunction | OwnLoss = "squared"
    quantiles: Sequence[float] | None = None
    power: float | None = None
    delta: float | None = None

    task = "regression"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "quantiles", self.objective.levels or None)

    @property
    def objective(self) -> Objective:
        return objective_for(self.loss, quantiles=self.quantiles, power=self.power, delta=self.delta)

    @property
    def needs(self) -> Needs:
        return super().needs._replace(objective=self.objective)

    @property
    def own_loss(self) -> LossFunction | None:
        return own.function if isinstance(own := self.objective, OwnLoss) else None

    def stored(self) -> Model:
        return replace(self, loss=own) if isinstance(own := self.objective, OwnLoss) else self
