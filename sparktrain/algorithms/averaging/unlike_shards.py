"""Signs that the shards hold different kinds of rows, so that the mean of their models suits none of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from sparktrain.data.balance import chi_square_test
from sparktrain.training.schedule import Schedule


def remedy(schedule: Schedule) -> str:
    return (
        "The partitions may be sorted or grouped, as by label or by customer, and averaging then loses accuracy. Leave "
        "repartition=False out, so that the rows are dealt evenly."
    ) + (" If they must stay, a lower averaging_frequency loses less." if schedule.steps_per_round > 1 else "")


def by_classes(counts: np.ndarray) -> str | None:
    """``counts`` has each shard's rows by class. Cramér's V is 0 for equal mixes, and 1 where none overlap."""
    table = counts[counts.any(axis=1)][:, counts.any(axis=0)].astype(np.float64)
    if min(table.shape) < 2:
        return None
    chi_square, p_value = chi_square_test(table)
    strength = math.sqrt(chi_square / table.sum() / (min(table.shape) - 1))
    if strength < 0.2 or p_value > 1e-6:
        return None
    return f"The workers' shards mix the classes very differently (Cramér's V is {strength:.2f})."


def by_losses(rounds: Sequence[Mapping[str, float]]) -> str | None:
    """Late in a fit on like shards, a round opens with about the loss that it goes on to have."""
    late = [each for each in rounds[max(len(rounds) // 2, 1) :] if "opening_loss" in each]
    if not (rows := sum(each["examples"] / each["steps"] for each in late)):
        return None
    shared, own = (np.mean([each[name] for each in late]) for name in ("opening_loss", "loss"))
    if not shared - own > max(abs(own) * (0.25 + 8 / math.sqrt(rows)), 0.05 * abs(rounds[0]["opening_loss"])):
        return None
    return (
        f"Each worker's own model fits its shard much better than their average does (a loss of {own:.3g} against "
        f"{shared:.3g}), so the training loss flatters the fitted model."
    )
