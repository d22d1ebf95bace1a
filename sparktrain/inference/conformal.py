"""Conformal quantiles: each is shifted until the promised share of some unseen rows lies on its side."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from sparktrain.data import arrow
from sparktrain.data.heads.targets import Targets
from sparktrain.errors import DataError
from sparktrain.inference.calibration import Calibration
from sparktrain.inference.sample import Sample

_FURTHEST_SHIFT, _HALVINGS = 2.0**30, 80


def calibrated(head: Targets, sample: Sample) -> tuple[Targets, Calibration]:
    """The head that keeps to the targets' natural range, and the shifts of its outputs.

    A shift comes before the head's link, so for a skewed target it moves large predictions further than small ones.
    """
    outputs, labels, weights = map(arrow.from_lists, sample.rows.columns)
    levels, rows = head.objective.levels, np.count_nonzero(weights)
    if rows < (fewest := math.ceil(round(1 / min(levels[0], 1 - levels[-1]), 9)) - 1):
        raise DataError(
            f"The quantiles {list(levels)} need at least {fewest} rows to be calibrated, and the data has {rows}. "
            "Pass more rows: a thousand bring the coverage within about two points."
        )
    head, outputs = head.in_natural_range(labels), np.sort(outputs.astype(np.float64))
    targets, shares = head.restored(labels), weights / weights.sum()

    def shift(own: np.ndarray, level: float) -> float:
        side = 1 if level >= 0.5 else -1  # An upper bound moves up to cover more, and a lower one down.
        wanted = max(level, 1 - level) * (rows + 1) / rows - 1e-9  # The next row counts as one that is not covered.

        def covers(outward: float) -> bool:
            return shares @ (side * (head.on_own_scale(own[:, None] + side * outward) - targets)[:, 0] >= 0) >= wanted

        return side * _least(covers) if not covers(-_FURTHEST_SHIFT) else 0.0

    return head, Calibration(scale=1.0, shifts=np.array(list(map(shift, outputs.T, levels))), sorts=True)


def _least(holds: Callable[[float], bool]) -> float:
    """Find by bisection the least shift for which the condition holds."""
    low, high = -_FURTHEST_SHIFT, _FURTHEST_SHIFT
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
