"""What each member of the ensemble does on its own to a shared layer's products."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sparktrain.kernels import members as kernels

_MASKS = 2048  # How many different ones a layer's dropout chooses from in a step.


def dropout_masks(
    random: np.random.Generator | None, rate: float, rows: int, width: int, run: int
) -> tuple[np.ndarray, np.ndarray]:
    """``kept`` and ``offsets`` for an ``Activation``. Units are left out in runs of that length."""
    if random is None or not rate:
        return np.ones(width, np.float32), np.zeros(rows, np.int64)
    kept = (random.random(_MASKS + width // run, np.float32) >= rate) / np.float32(1 - rate)
    return np.repeat(kept.astype(np.float32), run), random.integers(_MASKS, size=rows) * run


class Activation(NamedTuple):
    """``x = products * gains + biases``, and then ``x * gate(x) * scales * mask``.

    The gate is a cubic that rises from 0 at -2 to 1 at 2, which is close to GELU's and needs no exponential. Rows come
    member by member. The embeddings are ``products`` that all members share.
    """

    products: np.ndarray
    gains: np.ndarray  # These three have a row for each member.
    biases: np.ndarray
    scales: np.ndarray
    kept: np.ndarray  # Dropout's factors. A row's mask is the stretch of them from its offset, which is cheap to draw.
    offsets: np.ndarray

    def forward(self) -> np.ndarray:
        outputs = np.empty((len(self.offsets), self.gains.shape[1]), self.products.dtype)
        if not kernels.activate_members(*self, outputs):
            _, x, _, gate, masks = self._parts()
            np.multiply(x * gate * self.scales[:, None], masks, out=outputs.reshape(x.shape))
        return outputs

    def backward(self, delta: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Uses up ``delta``, and gives the gradient by the products. The others' go to ``gradients``, in order."""
        gradients.fill(0)
        if not kernels.back_through_members(delta, *self, *gradients):
            z, x, t, gate, masks = self._parts()
            passed = delta.reshape(x.shape) * masks
            by_x = passed * self.scales[:, None] * (gate + t * 0.75 * (1 - t * t))
            gradients += [each.sum(axis=1) for each in (by_x * z, by_x, passed * (x * gate))]
            np.multiply(by_x, self.gains[:, None], out=delta.reshape(x.shape))
        return delta if len(delta) == len(self.products) else delta.reshape(-1, *self.products.shape).sum(axis=0)

    def _parts(self) -> tuple[np.ndarray, ...]:
        members, width = self.gains.shape
        rows = len(self.offsets) // members
        z = self.products.reshape(1 if len(self.products) == rows else members, rows, width)
        x = z * self.gains[:, None] + self.biases[:, None]
        t, gate = gate_of(x)
        masks = sliding_window_view(self.kept, width)[self.offsets].reshape(x.shape)
        return z, x, t, gate, masks


def gate_of(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cubic's argument, and its value."""
    t = np.minimum(np.maximum(x * 0.5, -1), 1)
    return t, 0.5 + t * (0.75 - t * t * 0.25)
