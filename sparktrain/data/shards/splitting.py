"""Which rows go to which worker. That depends on a row's place in its partition, and never on the batching."""

from __future__ import annotations

import numpy as np

from sparktrain.randomness import generator, scramble

_SALT_OF_QUERIES = 1


class Dealer:
    """Deals one partition's rows to the workers like cards, so that sorted or skewed input gives them all fair shares.

    Each deal starts at a random worker. Strict turns would give a worker only one class when the labels alternate.
    """

    def __init__(self, workers: int, *, seed: int, partition: int) -> None:
        self._workers = workers
        self._salt = int(generator(seed, "deal", worker=partition).integers(2**63))
        self._dealt = 0

    def deal(self, rows: int, queries: np.ndarray | None = None) -> list[tuple[int, np.ndarray]]:
        """Each worker that gets any of the next ``rows`` rows, with their indices.

        Given the hashes of the rows' ``queries``, those alone decide, so that a query's rows meet from all partitions.
        """
        if queries is not None:
            return groups_of(scramble(queries, _SALT_OF_QUERIES) % np.uint64(self._workers))
        deals, places = np.divmod(np.arange(self._dealt, self._dealt + rows), self._workers)
        self._dealt += rows
        starts = (scramble(deals, self._salt) >> np.uint64(1)).astype(np.int64) % self._workers
        return groups_of((places + starts) % self._workers)


def groups_of(codes: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct code, with the indices at which it stands."""
    order = np.argsort(codes, kind="stable")
    edges = np.flatnonzero(np.diff(codes[order])) + 1
    return [(int(codes[members[0]]), members) for members in np.split(order, edges) if len(members)]
