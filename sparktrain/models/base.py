"""The interface between models and training: a ``Model`` is settings, and builds a live ``Network``."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import ClassVar, Literal

import numpy as np

from sparktrain.data.dataset import DataSet, Matrix
from sparktrain.models.losses import Loss, cross_entropy, squared_error
from sparktrain.optim.base import SparseGradient

Task = Literal["classification", "regression"]
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Signature:
    """What the data decides about a network."""

    inputs: int
    classes: int = 0
    target_units: np.ndarray | None = None  # For regression: the size of one normalized unit of each target.

    @property
    def outputs(self) -> int:
        if self.target_units is not None:
            return len(self.target_units)
        return 1 if self.classes == 2 else self.classes

    @property
    def usual_loss(self) -> Loss:
        return cross_entropy if self.target_units is None else partial(squared_error, units=self.target_units)


class Network(ABC):
    """A live model, as hooks and listeners see it.

    Attributes:
        named_parameters: Writable views of ``flat_parameters``, by name.
        buffers: float32 state that is averaged but not trained.
        counters: int64 state; the workers' largest value is kept.
        random: A generator that derives from the seed, the round and the worker, for noise that a retry repeats.
    """

    random: np.random.Generator

    def __init__(self, shapes: Shapes, loss: Loss, dtype: type = np.float32) -> None:
        self.loss = loss
        self._flat: np.ndarray = np.zeros(sum(map(math.prod, shapes.values())), dtype)
        self.named_parameters = MappingProxyType(named_views(self._flat, shapes))
        self.buffers = np.zeros(0, np.float32)
        self.counters = np.zeros(0, np.int64)

    @property
    def flat_parameters(self) -> np.ndarray:
        """All trained parameters as one vector. Assigning to it copies into it, so that the views stay valid."""
        return self._flat

    @flat_parameters.setter
    def flat_parameters(self, values: np.ndarray) -> None:
        self._flat[:] = values

    @abstractmethod
    def initialize(self, random: np.random.Generator) -> None:
        """Set the parameters that training starts from."""

    @abstractmethod
    def forward(self, features: Matrix) -> np.ndarray:
        """The raw outputs, of the shape (rows, outputs)."""

    @abstractmethod
    def loss_and_gradient(self, minibatch: DataSet) -> tuple[float, np.ndarray | SparseGradient]:
        """``sum(weight * loss) / rows``, and the gradient of that plus any penalty. The next call overwrites it."""


class Model(ABC):
    """What to train. The widths and classes come from the data."""

    task: ClassVar[Task]

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def has_intercept(self) -> bool:
        return True

    @abstractmethod
    def build(self, signature: Signature, dtype: type = np.float32) -> Network:
        """A network whose parameters are all zero."""


def named_views(flat: np.ndarray, shapes: Shapes) -> dict[str, np.ndarray]:
    views, start = {}, 0
    for name, shape in shapes.items():
        views[name] = flat[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)
    return views
