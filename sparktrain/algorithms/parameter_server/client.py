"""Pull and push between the workers and the servers. Server ``s`` lives in the task of worker ``s % workers``."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sparktrain.algorithms.parameter_server.server import Server
from sparktrain.algorithms.parameter_server.sharding import Sharding
from sparktrain.mesh.node import Node
from sparktrain.mesh.wire import message

_NO_KEYS = np.zeros(0, np.int32)


@message
@dataclass(frozen=True, eq=False)
class PushAndPull:
    """For each server in one task: the gradient of the keys that were pulled last, and the keys to pull now."""

    gradients: list[np.ndarray]
    weight: float
    keys: list[np.ndarray]


class Client:
    """Every worker pulls in every step, and serves the others meanwhile. A push travels with the next pull."""

    def __init__(self, node: Node, size: int, sharding: Sharding, servers: Sequence[Server], outputs: int) -> None:
        self._node, self._size, self._sharding, self._servers, self._outputs = node, size, sharding, servers, outputs
        self._pushed: tuple[list[np.ndarray], float] | None = None
        self.pulls, self.seconds = 0, 0.0
        self.meanwhile: Callable[[], None] = lambda: None  # A piece of work for each time that messages travel.

    def pull(self, keys: np.ndarray = _NO_KEYS) -> np.ndarray:
        """A row of weights for each of the distinct keys, after all earlier pushes."""
        began, size = time.perf_counter(), self._size
        self._places = self._sharding.divide(keys)
        requests = self._swap([keys.take(places) for places in self._places])
        answers = [server.pull([each[own] for each in requests]) for own, server in enumerate(self._servers)]
        replies = self._node.swap([[each[rank] for each in answers] for rank in range(size)], self.meanwhile)
        weights = np.empty((len(keys), self._outputs), np.float32)
        for server, places in enumerate(self._places):
            for column, values in zip(weights.T, replies[server % size][server // size].T, strict=True):
                column[places] = values
        self.pulls, self.seconds = self.pulls + 1, self.seconds + time.perf_counter() - began
        return weights

    def push(self, gradient: np.ndarray, weight: float) -> None:
        """The summed gradient for the keys just pulled, and the weight of its rows."""
        self._pushed = [gradient.take(places, axis=0) for places in self._places], weight

    def skip_step(self) -> None:
        self.push(self.pull(), 0.0)

    def flush(self) -> None:
        self._swap([])

    def _swap(self, keys: list[np.ndarray]) -> list[list[np.ndarray]]:
        (gradients, weight), self._pushed, size = self._pushed or ([], 0.0), None, self._size
        sent = [PushAndPull(gradients[rank::size], weight, keys[rank::size]) for rank in range(size)]
        received = self._node.swap(sent, self.meanwhile)
        for own, server in enumerate(self._servers if gradients else ()):
            server.push([each.gradients[own] for each in received], sum(each.weight for each in received))
        return [each.keys for each in received]
