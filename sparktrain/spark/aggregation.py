"""The shape of a tree of merges that fits the driver's limits."""

from __future__ import annotations

import math
from dataclasses import dataclass

from sparktrain.errors import TrainingError

_MIB = 2**20
_LARGEST_RECORD = 2**31 - 16 * _MIB


@dataclass(frozen=True)
class Tree:
    """At most ``most_leaves`` workers' values go straight to the driver, or else at most ``most_roots`` merged ones."""

    depth: int
    most_leaves: float = math.inf
    most_roots: float = math.inf

    @classmethod
    def within_limits(cls, limits: tuple[float, float], depth: int, workers: int, values: int, counters: int) -> Tree:
        """For results of that many floats, which are float32 from one worker and float64 once they are merged."""
        leaf, root = (size * values + 8 * counters for size in (4, 8))
        needed = (root if workers > 1 else leaf) * 1.02 + 2**16
        limit, heap = limits
        cause = f"A round's result, which holds the model and its optimizer's state, takes {needed / _MIB:,.1f} MB"
        smaller = "set average_optimizer_state=False to send less"
        if needed > _LARGEST_RECORD:
            raise TrainingError(f"{cause}, but Spark cannot send more than 2 GB at once. Freeze layers, or {smaller}.")
        for setting, has, wanted in (("maxResultSize", limit, needed), ("memory", heap, 2 * needed)):
            if wanted > has:
                raise TrainingError(
                    f"{cause}, but spark.driver.{setting} is {has / _MIB:,.1f} MB. Start the session with "
                    f"spark.driver.{setting}={math.ceil(2 * wanted / _MIB)}m or more, or {smaller}."
                )
        room = min(limit, max(heap / 4, needed))
        return cls(depth, max(room // (leaf * 1.02 + 2**15), 1), room // needed)

    def widths(self, leaves: int) -> list[int]:
        """The partitions of each level that merges on the executors."""
        widths, width = [], leaves
        scale = max(math.ceil(leaves ** (1 / self.depth)), 2)
        while width > scale + width / scale:  # As in Spark: only where another level saves time.
            widths.append(width := width // scale)
        if width > (self.most_roots if widths else self.most_leaves):
            widths[-1:] = [int(min(self.most_roots, max(width // 2, 1) if not widths else width))]
        return widths
