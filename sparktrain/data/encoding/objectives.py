"""What a regression minimizes, and what that asks of its targets. models/losses.py has the maths."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sparktrain import checks
from sparktrain.errors import DataError
from sparktrain.serialization import storable

_METRICS = {
    "squared": None,
    "absolute": None,
    "huber": "huber_loss",
    "quantile": "pinball_loss",
    "poisson": "poisson_deviance",
    "gamma": "gamma_deviance",
    "tweedie": "tweedie_deviance",
}
LOSSES = list(_METRICS)
_OWN_OPTIONS = {"quantiles": "quantile", "power": "tweedie", "delta": "huber"}


@storable
@dataclass(frozen=True, kw_only=True)
class Objective:
    loss: str = "squared"
    quantiles: Sequence[float] | None = None
    power: float | None = None
    delta: float | None = None

    def __post_init__(self) -> None:
        checks.one_of("loss", self.loss, _METRICS)
        for option, loss in _OWN_OPTIONS.items():
            if getattr(self, option) is not None and self.loss != loss:
                raise ValueError(f'{option} is for loss="{loss}", but loss is "{self.loss}". Change one of them.')
        if self.power is not None:
            checks.number("power", self.power, "(1, 2)")
        if self.delta is not None:
            checks.number("delta", self.delta, "(0, inf)")
        if self.loss == "quantile":
            given = checks.instance("quantiles", self.quantiles, Iterable, "a list, such as [0.1, 0.5, 0.9]")
            levels = tuple(checks.number("Each of quantiles", each, "(0, 1)") for each in given)
            if not levels or list(levels) != sorted(set(levels)):
                raise ValueError(f"quantiles must be one or more rising numbers, but it is {list(levels)}. Sort them.")
            object.__setattr__(self, "quantiles", levels)

    @property
    def variance_power(self) -> float | None:
        """Of a loss whose model gives the logarithm of the mean."""
        return {"poisson": 1.0, "gamma": 2.0, "tweedie": self.power or 1.5}.get(self.loss)

    @property
    def metric(self) -> str | None:
        """The name of its loss among the metrics, unless they have its like already."""
        return _METRICS[self.loss]

    def require_in_range(self, column: str, targets: np.ndarray) -> None:
        if self.variance_power and (bad := targets <= 0 if self.loss == "gamma" else targets < 0).any():
            needs = "above 0" if self.loss == "gamma" else "of at least 0"
            other = '"tweedie", which allows zeros' if targets.min() == 0 else '"squared"'
            raise DataError(
                f'Label column {column!r} has the value {targets[bad][0]:g}, but loss="{self.loss}" needs targets '
                f"{needs}. Filter out those rows, or use loss={other}."
            )

    def __str__(self) -> str:
        return ", ".join(f"{name}={each!r}" for name, each in vars(self).items() if each is not None)


SQUARED = Objective()
