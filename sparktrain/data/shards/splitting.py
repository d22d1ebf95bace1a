"""Which rows go to which worker, and which are held out. Both depend on a row's place, never on the batching."""

from __future__ import annotations

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.randomness import generator, scramble

_GOLDEN_RATIO = 0.6180339887498949


class Dealer:
    """Deals one partition's rows to the workers like cards, so that sorted or skewed input gives them all fair shares.

    Each deal starts at a random worker. Strict turns would give a worker only one class when the labels alternate.
    """

    def __init__(self, workers: int, *, seed: int, partition: int) -> None:
        self._workers = workers
        self._salt = int(generator(seed, "deal", worker=partition).integers(2**63))
        self._dealt = 0

    def deal(self, rows: int) -> list[tuple[int, np.ndarray]]:
        """Each worker that gets any of the next ``rows`` rows, with their indices."""
        deals, places = np.divmod(np.arange(self._dealt, self._dealt + rows), self._workers)
        self._dealt += rows
        starts = (scramble(deals, self._salt) >> np.uint64(1)).astype(np.int64) % self._workers
        return groups_of((places + starts) % self._workers)


class HoldOutByPlace:
    """Picks the fraction ``ratio`` of each class's rows as they stream by: one row from each run of ``1 / ratio``.

    A class's first row is never picked, so training sees every class. The loaders use it, and so does a fit that goes
    on from a checkpoint of version 1.
    """

    def __init__(self, ratio: float, *, seed: int, partition: int = 0) -> None:
        self._ratio = ratio
        self._salt = int(generator(seed, "hold out").integers(2**62))
        # Partitions pick evenly spread places in their runs, so that many short ones still add up to the ratio.
        self._phase = partition * _GOLDEN_RATIO
        self._seen: dict[object, int] = {}

    def pick(self, classes: pa.Array | None, rows: int) -> np.ndarray:
        """A mask over the next ``rows`` rows."""
        encoded = pc.dictionary_encode(pa.array(np.zeros(rows, np.int8)) if classes is None else classes)
        values, picked = encoded.dictionary.to_pylist(), np.zeros(rows, bool)
        for code, members in groups_of(encoded.indices.to_numpy()):
            value = values[code]
            ranks = self._seen.get(value, 0) + np.arange(len(members))
            self._seen[value] = int(ranks[-1]) + 1
            runs = np.floor(ranks * self._ratio + 1e-9)
            first, end = (np.ceil((edge - 1e-9) / self._ratio) for edge in (runs, runs + 1))
            first = np.maximum(first, 1)
            draws = scramble(runs, self._salt + zlib.crc32(repr(value).encode())) / 2.0**64
            picked[members] = ranks == first + np.floor((draws + self._phase) % 1 * (end - first))
        return picked


def groups_of(codes: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct code, with the indices at which it stands."""
    order = np.argsort(codes, kind="stable")
    edges = np.flatnonzero(np.diff(codes[order])) + 1
    return [(int(codes[members[0]]), members) for members in np.split(order, edges) if len(members)]
