"""Turns some users' events into questions: given those events of a user, which others did the user have?"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from sparktrain.data.heads.queries import starts_of
from sparktrain.data.indexing import ranges
from sparktrain.data.symbolic import Array

LONGEST_MEMORY = 200  # The latest events of an ordered history, which alone count.
_FOLDS = 5


def fading(lags: Array) -> Array:
    """The weight of an event after which the user has had that many further moments."""
    return 1 / (1 + lags)


class Histories(NamedTuple):
    """Events by user, and from the earliest on. ``users`` and ``moments`` count from 0 through all of them."""

    users: np.ndarray
    moments: np.ndarray
    items: np.ndarray
    weights: np.ndarray

    @classmethod
    def sorted(cls, users: np.ndarray, times: np.ndarray, items: np.ndarray, weights: np.ndarray) -> Histories:
        order = np.lexsort((items, times, users))
        users, times = users[order], times[order]
        is_new = (np.diff(users, prepend=-1) != 0) | (np.diff(times, prepend=0) != 0)
        return cls(users, np.cumsum(is_new) - 1, items[order], weights[order].astype(np.float32))

    def before(self, firsts: np.ndarray, ends: np.ndarray) -> sparse.csr_array:
        """For each of those stretches of one user's events, their weights for what follows the stretch."""
        lengths = np.minimum(ends - firsts, LONGEST_MEMORY)
        events = ranges(ends - lengths, lengths)
        lags = self.moments[np.repeat(ends - 1, lengths)] - self.moments[events]
        return _rows(self.weights[events] * fading(lags.astype(np.float32)), events, lengths, len(self.items))

    def whole(self, users: int, *, is_ordered: bool) -> sparse.csr_array:
        """For each user, the weights of all their events."""
        edges = np.searchsorted(self.users, np.arange(users + 1))
        if is_ordered:
            return self.before(edges[:-1], edges[1:])
        return _rows(self.weights, np.arange(len(self.items)), np.diff(edges), len(self.items))


class Questions(NamedTuple):
    """Each question is about one of the ``users``, and has a row of weights for the events that are given."""

    users: np.ndarray
    given: sparse.csr_array
    asked: np.ndarray  # For each event, the question whose answer it is.

    @classmethod
    def of_folds(cls, events: Histories, random: np.random.Generator) -> Questions:
        """Each user's events fall into a few folds at random, and each fold is asked for from the others."""
        starts, count = starts_of(events.users), len(events.items)
        lengths, folds = np.diff(starts, append=count), np.empty(count, np.int64)
        folds[np.argsort(events.users + random.random(count))] = ranges(0 * starts, lengths) % _FOLDS
        keys, asked = np.unique(events.users * _FOLDS + folds, return_inverse=True)
        users = keys // _FOLDS
        others = ranges(starts[users], lengths[users])
        others = others[asked[others] != np.repeat(np.arange(len(keys)), lengths[users])]
        return cls(users, _rows(events.weights[others], others, lengths[users] - np.bincount(asked), count), asked)

    @classmethod
    def of_next(cls, events: Histories) -> Questions:
        """The events of each moment are asked for from the earlier ones."""
        starts = starts_of(events.moments)
        users = events.users[starts]
        return cls(users, events.before(starts_of(events.users)[users], starts), events.moments)


def _rows(weights: np.ndarray, events: np.ndarray, lengths: np.ndarray, width: int) -> sparse.csr_array:
    return sparse.csr_array((weights, events, np.cumsum(np.r_[0, lengths])), shape=(len(lengths), width))
