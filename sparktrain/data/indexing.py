"""Runs of rows, and the columns that sparse rows touch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sparktrain.kernels import embeddings as embedding_kernels
from sparktrain.kernels import keys as key_kernels
from sparktrain.kernels import rows as row_kernels
from sparktrain.kernels.kernel import are_on


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """``arange(start, start + length)`` for each pair, joined."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """For rising ``groups``, each entry's place in its own, from 1."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups) + 1


def origins(before: Sequence[int], now: Sequence[int]) -> np.ndarray:
    """For runs that had the lengths ``before`` and changed at their ends: each place's earlier one, or -1."""
    lengths = np.array(now, np.int64)
    within = ranges(np.zeros_like(lengths), lengths)
    return np.where(within < np.repeat(before, now), within + np.repeat(np.cumsum(before) - before, now), -1)


def take_runs(source: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The rows of those ``ranges``."""
    words, rest = divmod(source.itemsize * math.prod(source.shape[1:]), 4)
    if are_on() and words and not rest:
        taken = np.empty((lengths.sum(), *source.shape[1:]), source.dtype)
        given, into = (each.reshape(-1).view(np.uint32) for each in (source, taken))
        if row_kernels.take_runs(given, starts * words, lengths * words, into):
            return taken
    return source.take(ranges(starts, lengths), axis=0)


def add_rows(
    sums: np.ndarray, targets: np.ndarray, table: np.ndarray, sources: np.ndarray, weights: np.ndarray
) -> None:
    """``sums[target] += table[source] * weight`` for each entry in turn."""
    if not embedding_kernels.add_rows(sums, targets, table, sources, weights):
        places = targets[:, None] * sums.shape[1] + np.arange(sums.shape[1])
        np.add.at(sums.reshape(-1), places.ravel(), (table[sources] * weights[:, None]).ravel())


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``np.unique`` with the inverse, for keys from 0 to 2³¹ - 1.

    It sorts by radix, which NumPy does for each half of the bits. NumPy's sort of whole keys is no faster, and its
    AVX-512 form takes four times as long on AMD's Zen 4.
    """
    if ranked := _compiled(keys):
        return ranked
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    return _ranked(keys, order.take(np.argsort((keys >> 16).astype(np.uint16).take(order), kind="stable")))


def united(runs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """``distinct`` of the joined runs. Where each is rising, NumPy's stable sort has only to merge them."""
    keys = np.concatenate(runs)
    return _compiled(keys) or _ranked(keys, np.argsort(keys, kind="stable"))


def _compiled(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    work, counts = np.empty((2, len(keys)), np.int64), np.empty(2**key_kernels.DIGIT_BITS, np.int64)
    found, places = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
    return (found[: counts[0]], places) if key_kernels.rank(keys, work, counts, found, places) else None


def _ranked(keys: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ordered = keys.astype(np.int32, copy=False).take(order)
    is_first = np.ones(len(keys), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    ranks = np.cumsum(is_first, dtype=np.int32)
    ranks -= 1
    places = np.empty(len(keys), np.int32)
    places[order] = ranks
    return ordered.take(np.flatnonzero(is_first)), places
