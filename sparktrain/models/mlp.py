"""Multilayer perceptrons."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sparktrain import checks
from sparktrain.data.encoding.objectives import Objective
from sparktrain.models.base import Model, Network
from sparktrain.models.layers import ACTIVATIONS, LayeredNetwork
from sparktrain.models.regression import Regression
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
@dataclass(frozen=True, kw_only=True, init=False, repr=False)
class MLPRegressor(Regression, _MLP):
    """Fully connected layers that predict numbers. It has ``MLPClassifier``'s options too.

    Args:
        loss: ``"squared"`` (the default), ``"absolute"``, ``"huber"``, ``"quantile"``, ``"poisson"``, ``"gamma"`` or
            ``"tweedie"``.
        quantiles: For ``"quantile"``: rising levels, such as ``[0.1, 0.5, 0.9]``. Each row gets a prediction of each.
        power: For ``"tweedie"``: between 1 and 2, and by default 1.5.
        delta: For ``"huber"``: the error beyond which the loss is linear. By default, one normalized unit.
        objective: Those four as one value, which is how they are kept and saved.
    """

    def __init__(
        self,
        *,
        hidden_layer_sizes: Sequence[int] = (128, 64),
        activation: str = "relu",
        l2: float = 0.0,
        loss: str | None = None,
        quantiles: Sequence[float] | None = None,
        power: float | None = None,
        delta: float | None = None,
        objective: Objective | None = None,
    ) -> None:
        self._set_objective(objective, loss=loss, quantiles=quantiles, power=power, delta=delta)
        _MLP.__init__(self, hidden_layer_sizes=hidden_layer_sizes, activation=activation, l2=l2)

    def __repr__(self) -> str:
        return self._with_objective(_MLP.__repr__(self))
