"""The merge of workers' results."""

from __future__ import annotations

from sparktrain.kernels.kernel import Doubles, Floats, Out, kernel


@kernel
def add_weighted(total: Out[Doubles], values: Floats, weight: float, is_first: bool) -> bool:
    if len(values) != len(total):
        return False
    for i in range(len(total)):
        total[i] = values[i] * weight if is_first else total[i] + values[i] * weight
    return True


@kernel
def divide_and_round(total: Doubles, rows: float, mean: Out[Floats]) -> bool:
    for i in range(len(total)):
        mean[i] = total[i] / rows
    return True
