"""One replica on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextvars import copy_context

import numpy as np
from numpy.typing import ArrayLike

from sparktrain import checks
from sparktrain.data.dataset import DataSet, MultiDataSet, Rows
from sparktrain.inference.trained_model import TrainedModel
from sparktrain.models.base import Network
from sparktrain.training.worker import Replica

Fed = Iterable[tuple[Rows, float]]  # Minibatches, each with the seconds that fetching it took.
Handler = Callable[["Trainer", BaseException], None]


class Trainer:
    """Trains its replica on the minibatches that it is fed, alone between averages.

    A ``ParallelWrapper`` makes one for each worker, by calling its ``trainer=`` with the replica and the id. A subclass
    may override ``fit_minibatch`` and ``averaging_required``. Once the thread has failed, the methods that feed or wait
    raise its error.
    """

    def __init__(self, replica: Replica, uuid: str) -> None:
        self.replica, self._uuid = replica, uuid
        self._thread = threading.Thread(target=copy_context().run, args=[self._run], name=uuid, daemon=True)
        self._changed = threading.Condition()
        self._training = threading.RLock()  # Held during a step, so that nothing else sees half of one.
        self._waiting: Fed | None = None  # The queue, which holds one minibatch or one stream.
        self._is_started = self._is_busy = self._is_stopping = False
        self._error: BaseException | None = None
        self.exception_handler: Handler | None = None

    def fit_minibatch(self, minibatch: Rows, etl_seconds: float) -> None:
        """One step with its hooks and listeners, on the trainer's thread."""
        self.replica.step(minibatch, etl_seconds)

    def averaging_required(self) -> bool:
        """Whether the replica is set to the mean of all in each round. The fitted model is their mean either way."""
        return True

    def get_uuid(self) -> str:
        return self._uuid

    def feed_data_set(self, minibatch: DataSet, etl_time: float = 0.0) -> None:
        """Queue a minibatch, and block while one is already waiting. ``etl_time`` is the ms spent fetching it."""
        self.feed_stream([(checks.instance("The minibatch", minibatch, DataSet, "a DataSet"), etl_time / 1000)])

    def feed_multi_data_set(self, minibatch: MultiDataSet, etl_time: float = 0.0) -> None:
        checks.instance("The minibatch", minibatch, MultiDataSet, "a MultiDataSet")
        self.feed_stream([(minibatch, etl_time / 1000)])

    def feed_stream(self, minibatches: Fed) -> None:
        """Queue many minibatches at once. The trainer's own thread draws them, which saves a handover for each."""
        with self._changed:
            self._wait_for(lambda: self._waiting is None)
            if self._is_stopping:
                raise RuntimeError(f"The trainer {self._uuid} was shut down, and takes no more minibatches.")
            self._waiting = minibatches
            self._changed.notify_all()

    def get_model(self) -> Network:
        """The live replica."""
        return self.replica.network

    def get_updater_params(self) -> np.ndarray:
        """A copy of the optimizer's state, with a row for each of its slots."""
        with self._training:
            return self.replica.updater.export_state().copy()

    def update_model_params(self, parameters: ArrayLike) -> None:
        """Copy ``parameters`` over the replica's, between two steps."""
        with self._training:
            self.get_model().flat_parameters = _sized("parameters", parameters, self.get_model().flat_parameters.shape)

    def update_updater_params(self, state: ArrayLike) -> None:
        """Copy ``state`` over the optimizer's, between two steps."""
        with self._training:
            self.replica.set_updater_state(_sized("optimizer's state", state, self.replica.updater.state.shape))

    def update_model(self, model: Trainer | TrainedModel) -> None:
        """Copy in the parameters, the buffers and the optimizer's state of a fitted model or of another trainer."""
        state: np.ndarray | None
        if isinstance(model, Trainer):
            with model._training:
                values = model.get_model().export()
                values, state = values._replace(parameters=values.parameters.copy()), model.get_updater_params()
        else:
            values, state = model.state.values, model.state.updater_state
        with self._training:
            self.update_model_params(values.parameters)
            self.get_model().load(values)
            if state is None:
                self.replica.set_updater_state(None)
            else:
                self.update_updater_params(state)

    def start(self) -> None:
        self._thread.start()

    def is_running(self) -> bool:
        """Whether the thread is alive."""
        self._raise_error()
        return self._thread.is_alive()

    def wait_till_running(self) -> None:
        """Block until the thread has started."""
        with self._changed:
            self._wait_for(lambda: self._is_started)

    def wait_until_idle(self) -> None:
        """Block until all the minibatches that were fed are finished."""
        with self._changed:
            self._wait_for(lambda: self._waiting is None and not self._is_busy)

    def set_uncaught_exception_handler(self, handler: Handler | None) -> None:
        """Have ``handler(trainer, error)`` called, on the trainer's thread, when that thread fails."""
        self.exception_handler = handler

    def request_stop(self) -> None:
        """Have the thread end after its present step, without waiting for that."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()

    def shutdown(self) -> None:
        """Stop the thread and wait for it. A minibatch that is still queued is not trained."""
        self.request_stop()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: condition() or self._is_stopping or self._error is not None)
        self._raise_error()

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _run(self) -> None:
        try:
            while (fed := self._next()) is not None:
                for minibatch, etl_seconds in fed:
                    with self._training:
                        self.fit_minibatch(minibatch, etl_seconds)
                    if self._is_stopping:
                        return
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
            if self.exception_handler is not None:
                self.exception_handler(self, error)

    def _next(self) -> Fed | None:
        with self._changed:
            self._is_started, self._is_busy = True, False
            if self._waiting is None:
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting is not None or self._is_stopping)
            if self._is_stopping:
                return None
            fed, self._waiting, self._is_busy = self._waiting, None, True
            self._changed.notify_all()
            return fed


def _sized(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(values, np.float32)
    if array.size != np.prod(shape):
        raise ValueError(f"The replica's {name} must have {np.prod(shape)} values, but {array.size} were given.")
    return array.reshape(tuple(shape))
