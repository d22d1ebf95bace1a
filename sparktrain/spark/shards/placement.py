"""Which executor should hold which worker's shard."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence


def spread(homes: Sequence[str | None], slots: Mapping[str, int]) -> list[str]:
    """A home for each worker, such that a round takes the fewest turns of the slots and the fewest workers move."""
    turns = -(-len(homes) // sum(slots.values()))
    load, kept = Counter[str](), {}
    for worker, home in enumerate(homes):
        if home is not None and load[home] < turns * slots.get(home, 0):
            load[home] += 1
            kept[worker] = home
    for worker in range(len(homes)):
        if worker not in kept:
            kept[worker] = min(slots, key=lambda executor: (load[executor] + 1) / slots[executor])
            load[kept[worker]] += 1
    return [kept[worker] for worker in range(len(homes))]
