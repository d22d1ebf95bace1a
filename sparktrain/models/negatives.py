"""What the recommenders share: the sample of items that stands for them all in a softmax."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from sparktrain.data.bags import Bag
from sparktrain.data.symbolic import Array
from sparktrain.data.vocabulary import UNKNOWN


class Negatives:
    """Draws ``size`` items by the root of their ``counts``, one from each equal slice of the chances."""

    def __init__(self, counts: np.ndarray, size: int) -> None:
        self._counts, self._size = counts, size

    @cached_property
    def _chances(self) -> np.ndarray:
        """Of being drawn, added up over the items."""
        return np.cumsum(np.sqrt(self._counts + 1), dtype=np.float64)

    def with_repeats(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The items, with how often each is expected to be drawn."""
        chances, size = self._chances, self._size
        drawn = np.searchsorted(chances, (np.arange(size) + random.random(size)) * (chances[-1] / size))
        drawn = np.minimum(drawn, len(chances) - 1)
        return drawn, (chances[drawn] - np.where(drawn, chances[drawn - 1], 0)) * (size / chances[-1])

    def drawn(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Distinct items, with what each one's term of a sum over all items is to be divided by."""
        drawn, expected = self.with_repeats(random)
        items, firsts, repeats = np.unique(drawn, return_index=True, return_counts=True)
        return items, expected[firsts] / repeats


def single_ids(ids: Array | Bag) -> Array:
    """A matrix, such as one that a hook has seen, gives its ids as bags. An empty one has the unknown id."""
    if not isinstance(ids, Bag):
        return ids
    keys = np.full(len(ids), UNKNOWN)
    keys[ids.rows] = ids.keys
    return keys
