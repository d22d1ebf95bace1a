"""What each member of the ensemble does on its own to a shared layer's products."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sparktrain.data.symbolic import Array
from sparktrain.kernels import members as kernels
from sparktrain.kernels.kernel import are_on

_MASKS = 2048  # How many different ones a layer's dropout chooses from in a step.


class Dropout(NamedTuple):
    """A row's mask is the stretch of the factors ``kept`` that starts at its offset, which is cheap to draw."""

    kept: np.ndarray
    offsets: np.ndarray

    @classmethod
    def drawn(cls, random: np.random.Generator, rates: np.ndarray, rows: int, width: int, run: int) -> Dropout | None:
        """Each rate is for an equal part of the rows. Units are left out in runs of the length ``run``."""
        if not rates.any():
            return None
        rates = rates.astype(np.float32)[:, None]
        kept = (random.random(_MASKS + width // run, np.float32) >= rates) / (1 - rates)
        offsets = random.integers(_MASKS, size=(len(rates), rows // len(rates)))
        offsets += np.arange(0, kept.size, kept.shape[1])[:, None]
        return cls(kept.ravel() if run == 1 else np.repeat(kept, run), offsets.ravel() * run)

    def masks(self, shape: tuple[int, ...]) -> np.ndarray:
        return sliding_window_view(self.kept, shape[-1])[self.offsets].reshape(shape)


class Activation(NamedTuple):
    """``x = products * gains + biases``, and then ``x * gate(x) * scales * mask``.

    The gate is a cubic that rises from 0 at -2 to 1 at 2, which is close to GELU's and needs no exponential. Arrays
    have the shape (members, rows, width). The embeddings are ``products`` that a network's members share.
    """

    products: Array
    gains: np.ndarray  # These three have one row for each member.
    biases: np.ndarray
    scales: np.ndarray
    dropout: Dropout | None

    def forward(self) -> Array:
        if are_on() and isinstance(self.products, np.ndarray):
            outputs = np.empty((len(self.gains), *self.products.shape[1:]), self.products.dtype)
            if kernels.activate_members(*(*self._for_kernels(), _flat(outputs))):
                return outputs
        x = self._own_products * self.gains + self.biases
        outputs = x * gate_of(x)[1] * self.scales
        return outputs * self.dropout.masks(x.shape) if self.dropout else outputs

    def backward(self, delta: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Give the gradient by the products, using up ``delta``. The other three's go to ``gradients``."""
        gradients.fill(0)
        if not (are_on() and kernels.back_through_members(_flat(delta), *self._for_kernels(), *gradients)):
            t, gate = gate_of(x := self._own_products * self.gains + self.biases)
            passed = delta * self.dropout.masks(x.shape) if self.dropout else delta
            by_x = passed * self.scales * (gate + t * 0.75 * (1 - t * t))
            gradients += [terms.sum(axis=1) for terms in (by_x * self._own_products, by_x, passed * (x * gate))]
            np.multiply(by_x, self.gains, out=delta)
        is_shared = len(delta) > len(self.products)
        return delta.reshape(len(self.products), -1, *delta.shape[1:]).sum(axis=1) if is_shared else delta

    @property
    def _own_products(self) -> Array:
        members, networks = len(self.gains), self.products.shape[0]
        is_plain = networks in (1, members)
        return self.products if is_plain else self.products.take(np.arange(members) * networks // members, axis=0)

    def _for_kernels(self) -> tuple[np.ndarray, ...]:
        rows, width = len(self.gains) * self.products.shape[1], self.gains.shape[2]
        dropout = self.dropout or (np.ones(width, np.float32), np.zeros(rows, np.int64))
        return *map(_flat, self[:4]), *dropout


def _flat(array: Array) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def gate_of(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cubic's argument, and its value."""
    t = np.minimum(np.maximum(x * 0.5, -1), 1)
    return t, 0.5 + t * (0.75 - t * t * 0.25)
