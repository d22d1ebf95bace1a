"""The best products of some vectors with those of a shelf, found a block of items at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sparktrain.data.indexing import ranges, ranks_within
from sparktrain.inference.recommending.shelf import Shelf

_FIRST_ITEMS, _SCORES_AT_ONCE = 2048, 2**22


class Top(NamedTuple):
    """By user, and then from the best item down. Items are places on the shelf."""

    users: np.ndarray
    items: np.ndarray
    scores: np.ndarray

    @property
    def ranks(self) -> np.ndarray:
        return ranks_within(self.users)


def search(
    shelf: Shelf, vectors: np.ndarray, gets_popular: np.ndarray, excluded: tuple[np.ndarray, np.ndarray], k: int
) -> Top:
    """Only the items that beat a user's k-th best so far are sorted. ``excluded`` has pairs of a user and a place."""
    top, least = Top(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0)), np.full(len(vectors), -np.inf, "f4")
    (whose, left_out), start, size = excluded, 0, max(_FIRST_ITEMS, k)
    while start < len(shelf):
        scores = vectors @ shelf.vectors[start : start + size].T
        scores[gets_popular] = shelf.shares[start : start + size]
        is_here = (left_out >= start) & (left_out < start + size)
        scores[whose[is_here], left_out[is_here] - start] = -np.inf
        if not start and k < scores.shape[1]:
            least = np.nextafter(np.partition(scores, -k)[:, -k], least)
        rows, places = np.divmod(np.flatnonzero(scores > least[:, None]), scores.shape[1])
        top = _best(top, Top(rows, places + start, scores[rows, places]), k)
        is_last = top.ranks == k
        least[top.users[is_last]] = top.scores[is_last]
        start, size = start + size, min(size * 64, _SCORES_AT_ONCE // len(vectors))
    return top


def _best(earlier: Top, later: Top, k: int) -> Top:
    """Of equal scores, the earlier item wins."""
    found = Top(*map(np.concatenate, zip(earlier, later, strict=True)))
    order, counts = np.lexsort([-found.scores, found.users]), np.bincount(found.users)
    kept = order[ranges(np.cumsum(counts) - counts, np.minimum(counts, k))]
    return Top(*(array[kept] for array in found))
