"""Trainers that share thresholded updates after every step, and so never need averaging."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from sparktrain.data.dataset import Rows
from sparktrain.models.base import Network
from sparktrain.parallel.trainer import Trainer
from sparktrain.training.worker import Replica


class SharedUpdates:
    """Where the trainers meet after each step. Their messages are signs, whose sum is exact in any order."""

    def __init__(self, trainers: int, threshold: float) -> None:
        self.threshold = threshold
        self._messages: list[np.ndarray] = []
        self._barrier = threading.Barrier(trainers, action=self._add_up)

    def exchange(self, signs: np.ndarray) -> np.ndarray:
        """Wait for all trainers' messages, and return their sum."""
        self._messages.append(signs)
        self._barrier.wait()
        return self._total

    def _add_up(self) -> None:
        self._total = sum(self._messages[1:], self._messages[0].astype(np.int16))
        self._messages = []

    def abort(self) -> None:
        self._barrier.abort()


class SharedUpdateTrainer(Trainer):
    """Adds each update to a private ``residual``, and sends every entry beyond the threshold as just that much.

    Every replica applies the sum of all messages, so they stay equal. Each keeps its own optimizer state.
    """

    def __init__(self, replica: Replica, uuid: str, updates: SharedUpdates) -> None:
        super().__init__(replica, uuid)
        self._updates = updates
        self.residual, self._before, self._work = np.zeros((3, len(replica.network.flat_parameters)), np.float32)

    def averaging_required(self) -> bool:
        return False

    def fit_minibatch(self, minibatch: Rows, etl_seconds: float) -> None:
        self.replica.step(minibatch, etl_seconds, self._shared)

    def request_stop(self) -> None:
        super().request_stop()
        self._updates.abort()

    @contextmanager
    def _shared(self, network: Network) -> Iterator[None]:
        threshold, residual, before, work = np.float32(self._updates.threshold), self.residual, self._before, self._work
        before[:] = network.export().parameters
        yield
        residual += np.subtract(network.export().parameters, before, out=work)
        signs = (residual >= threshold).view(np.int8) - (residual <= -threshold).view(np.int8)
        residual -= np.multiply(signs, threshold, out=work)
        before += np.multiply(self._updates.exchange(signs), threshold, out=work)
        if not np.isfinite(residual.sum()):  # NaN passes no threshold. Let the commit see it.
            before += residual
        network.flat_parameters = before
