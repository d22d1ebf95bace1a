"""Multilayer perceptrons."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sparktrain import checks
from sparktrain.models.base import Model, Network
from sparktrain.models.layers import ACTIVATIONS, LayeredNetwork
from sparktrain.models.signature import Signature
from sparktrain.serialization import storable


@dataclass(frozen=True, kw_only=True)
class _MLP(Model):
    hidden_layer_sizes: Sequence[int] = (128, 64)
    activation: str = "relu"
    l2: float = 0.0

    def __post_init__(self) -> None:
        checks.instance("hidden_layer_sizes", self.hidden_layer_sizes, Iterable, "a list of widths, such as [256, 128]")
        sizes = tuple(checks.whole_number("Each of hidden_layer_sizes", size) for size in self.hidden_layer_sizes)
        object.__setattr__(self, "hidden_layer_sizes", sizes)
        checks.one_of("activation", self.activation, ACTIVATIONS)
        checks.number("l2", self.l2)

    @property
    def is_linear(self) -> bool:
        return not self.hidden_layer_sizes

    def build(self, signature: Signature, *, gpu: int | None = None, dtype: type = np.float32) -> Network:
        widths = [signature.inputs, *self.hidden_layer_sizes, signature.outputs]
        return LayeredNetwork(
            widths,
            signature.usual_loss,
            activation=self.activation,
            is_sparse=signature.is_sparse,
            l2=self.l2,
            dtype=dtype,
        )


@storable
class MLPClassifier(_MLP):
    """Fully connected layers trained by cross-entropy.

    Args:
        hidden_layer_sizes: The width of each hidden layer.
        activation: ``"relu"`` or ``"tanh"``.
        l2: Adds ``l2 / 2 * sum(w * w)`` over the weights to the mean loss.
    """

    task = "classification"
    ends_in_log_odds = True


@storable
class MLPRegressor(_MLP):
    """Fully connected layers trained by mean squared error. It has ``MLPClassifier``'s options."""

    task = "regression"
