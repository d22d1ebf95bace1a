"""What a loss is, and what a regression's loss says of itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

# Takes outputs and labels. Returns each row's loss, and that loss's derivatives by the row's outputs.
Loss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
# A lower log-probability gives derivatives whose products are denormal floats, which many CPUs handle very slowly.
LEAST_EXPONENT = -30


@dataclass(frozen=True, kw_only=True)
class Objective(ABC):
    """What a regression minimizes. Its fields are options of the regressors, under the same names."""

    name: ClassVar[str]  # As ``loss=`` spells it.
    metric: ClassVar[str | None] = None  # The name of its mean among the metrics, unless they have its like already.
    has_log_link: ClassVar[bool] = False  # The output is the logarithm of the mean.
    is_robust: ClassVar[bool] = False  # Its derivatives are bounded, so that a wild target weighs no more than others.

    @property
    def levels(self) -> Sequence[float]:
        """The quantiles that it predicts, each with an output of its own."""
        return ()

    def require_in_range(self, column: str, targets: np.ndarray) -> None:  # noqa: B027
        """Refuse targets for which it is not defined."""

    def fitted(self, targets: np.ndarray, centres: np.ndarray, units: np.ndarray) -> Objective:
        """The objective for training targets like those, which are normalized by those centres and units."""
        return self

    @abstractmethod
    def __call__(self, outputs: np.ndarray, labels: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give each row's loss in the targets' own units, and its derivatives for the normalized targets.

        Args:
            labels: The normalized targets.
            units: The size of one normalized unit of each target.
        """
