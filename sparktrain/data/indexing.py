"""The columns that sparse rows touch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``np.unique`` with the inverse, for keys from 0 to 2³¹ - 1.

    It sorts by each half of the bits in turn, which NumPy does by radix. NumPy's sort of whole keys is no faster, and
    its AVX-512 form takes four times as long on AMD's Zen 4.
    """
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    return _ranked(keys, order.take(np.argsort((keys >> 16).astype(np.uint16).take(order), kind="stable")))


def united(runs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """``distinct`` of the joined runs. It is faster where each is rising, as a stable sort then only merges them."""
    keys = np.concatenate(runs)
    return _ranked(keys, np.argsort(keys, kind="stable"))


def _ranked(keys: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ordered = keys.astype(np.int32, copy=False).take(order)
    is_first = np.ones(len(keys), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    ranks = np.cumsum(is_first, dtype=np.int32)
    ranks -= 1
    places = np.empty(len(keys), np.int32)
    places[order] = ranks
    return ordered.take(np.flatnonzero(is_first)), places
