"""The register of the regression losses."""

from __future__ import annotations

from dataclasses import fields

from sparktrain import checks
from sparktrain.data.heads.losses.base import Objective
from sparktrain.data.heads.losses.deviances import GammaDeviance, PoissonDeviance, TweedieDeviance
from sparktrain.data.heads.losses.distances import AbsoluteError, HuberLoss, SquaredError
from sparktrain.data.heads.losses.own import LossFunction, OwnLoss
from sparktrain.data.heads.losses.pinball import PinballLoss

KINDS: list[type[Objective]] = [
    SquaredError,
    AbsoluteError,
    HuberLoss,
    PinballLoss,
    PoissonDeviance,
    GammaDeviance,
    TweedieDeviance,
]


def objective_for(loss: str | LossFunction | OwnLoss, **options: object) -> Objective:
    """Make the objective of that name or function. An option that is ``None`` was not given."""
    by_name = {kind.name: kind for kind in KINDS}
    own = loss if isinstance(loss, OwnLoss) else OwnLoss.of(loss) if callable(loss) else None
    chosen = OwnLoss if own else by_name[checks.one_of("loss", loss, by_name)]
    given = {option: value for option, value in options.items() if value is not None}
    for option in given.keys() - _options_of(chosen):
        owner = next(kind.name for kind in KINDS if option in _options_of(kind))
        raise ValueError(f'{option} is for loss="{owner}", but loss is "{chosen.name}". Change one of them.')
    return own or chosen(**given)


def _options_of(kind: type[Objective]) -> set[str]:
    return {field.name for field in fields(kind)}
