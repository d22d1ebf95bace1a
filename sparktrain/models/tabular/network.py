"""An ensemble of perceptrons that share their embeddings and their hidden matrices."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise
from types import MappingProxyType

import numpy as np

from sparktrain.data.compact import Array, Compact, Layout
from sparktrain.data.dataset import DataSet, Matrix
from sparktrain.models.base import named_views
from sparktrain.models.layers import NoiseFollowingNetwork
from sparktrain.models.losses import log_softmax, smoothing_derivatives
from sparktrain.models.signature import Signature
from sparktrain.models.tabular.architecture import Architecture
from sparktrain.models.tabular.embeddings import Embeddings, Lookup
from sparktrain.models.tabular.members import Activation, dropout_masks, gate_of
from sparktrain.optim.matrices import Matrices

_ROWS_AT_ONCE = 512  # In predicting, so that the members' activations stay in the CPU's cache.
# A layer's products are multiplied by these over the root of its inputs. One rate then suits layers of any width.
_HIDDEN_SCALE, _OUTPUT_SCALE = 6.0, 4.0
# Under dropout, a useless unit's scale and output weights pull each other to zero. Below this they are set to it, as
# their products would be denormal floats, which make a step several times slower on Intel's CPUs.
_FADED = 1e-6


class TabularNetwork(NoiseFollowingNetwork):
    """A member has its own gain, bias and scale for each embedded input and hidden unit, and its own output layer.

    Each member learns from its own loss, and they predict together. The one buffer is the noise: the recent loss as a
    share of the prior's. With no ``dropout`` given, the rate follows it.
    """

    _smoothing_loss = 0.0

    def __init__(
        self, architecture: Architecture, signature: Signature, dropout: float | None, dtype: type = np.float32
    ) -> None:
        self._architecture, self._signature, self._dropout = architecture, signature, dropout
        self._loss, self._members = signature.usual_loss, architecture.ensemble_size
        self._embeddings = Embeddings(architecture, signature.fields[0].columns)
        self._widths = widths = [self._embeddings.width, *architecture.hidden_layer_sizes]
        self._scales = [1.0, *(_HIDDEN_SCALE / math.sqrt(each) for each in widths[:-1])]
        self._output_scale = _OUTPUT_SCALE / math.sqrt(widths[-1])
        hidden = {f"weights_{layer}": shape for layer, shape in enumerate(pairwise(widths), start=1)}
        shapes = {
            **self._embeddings.shapes,
            **hidden,
            **{f"members_{layer}": (3, self._members, width) for layer, width in enumerate(widths)},
            "output_weights": (self._members, widths[-1], signature.outputs),
            "output_bias": (signature.outputs,),
        }
        self._flat = np.zeros(sum(map(math.prod, shapes.values())), dtype)
        self._gradient, self._noise = np.empty_like(self._flat), np.zeros(1, np.float32)
        self.named_parameters = MappingProxyType(named_views(self._flat, shapes))
        self._gradients = named_views(self._gradient, shapes)
        self._factors = self._flat[sum(map(math.prod, (self._embeddings.shapes | hidden).values())) :]
        self.hidden_matrices = Matrices.named(list(hidden), shapes)

    def initialize(self, random: np.random.Generator) -> None:
        """The members start apart, as each sees the inputs under signs of its own."""
        named = self.named_parameters
        self._embeddings.initialize(named, random)
        named["members_0"][:] = 1
        named["members_0"][2] = random.choice([-1, 1], named["members_0"][2].shape)
        for layer in range(1, len(self._widths)):
            named[f"weights_{layer}"][:] = random.normal(0, 1 / _HIDDEN_SCALE, named[f"weights_{layer}"].shape)
            named[f"members_{layer}"][::2] = 1
        named["output_weights"][:] = random.normal(0, 0.5 / _OUTPUT_SCALE, named["output_weights"].shape)
        named["output_bias"][:] = self._architecture.prior

    def first_tables(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        return self._embeddings.first_tables(random)

    @property
    def dropout(self) -> float:
        """It has a cap because it raises the loss, and so itself."""
        excess = float(self._noise[0]) - self._architecture.tolerated_noise
        return min(max(0.6 * excess, 0), 0.3) if self._dropout is None else self._dropout

    def forward(self, features: Matrix) -> np.ndarray:
        starts = range(0, max(features.shape[0], 1), _ROWS_AT_ONCE)
        return np.vstack([self._together(self._pass(features[at : at + _ROWS_AT_ONCE], None)[-1]) for at in starts])

    def serving_function(self, layout: Layout) -> Callable[[Compact], Array]:
        named, embedded = self.named_parameters, self._embeddings.serving_function(self.named_parameters, layout)
        layers = []
        for layer, scale in enumerate(self._scales):
            gains, biases, scales = named[f"members_{layer}"][:, :, None]
            layers.append((named.get(f"weights_{layer}"), gains * scale, biases, scales))
        output_weights = named["output_weights"] * self._output_scale

        def forward(rows: Compact) -> Array:
            x = embedded(rows)
            for weights, gains, biases, scales in layers:
                x = (x if weights is None else x @ weights) * gains + biases
                x = x * gate_of(x)[1] * scales
            return self._together(x @ output_weights + named["output_bias"])

        return forward

    def _together(self, outputs: np.ndarray) -> np.ndarray:
        """The outputs for the mean of the members' predictions, which may be probabilities or counts."""
        signature = self._signature
        if signature.target_units is not None:
            return _log_mean_exp(outputs) if signature.objective.variance_power else outputs.mean(axis=0)
        if signature.classes > 2:
            return _log_mean_exp(log_softmax(outputs))
        return _log_mean_exp(-np.logaddexp(0, -outputs)) - _log_mean_exp(-np.logaddexp(0, outputs))

    def loss_and_gradient(self, minibatch: DataSet) -> tuple[float, np.ndarray]:
        named, gradients = self.named_parameters, self._gradients
        self._factors[np.abs(self._factors) < _FADED] = 0
        lookup, activations, hidden, outputs = self._pass(minibatch.features, self.random)
        loss, by_outputs = self._members_loss(outputs, minibatch)
        by_outputs.sum(axis=(0, 1), out=gradients["output_bias"])
        by_outputs *= self._output_scale
        last = hidden[-1].reshape(self._members, len(minibatch), -1)
        np.matmul(last.transpose(0, 2, 1), by_outputs, out=gradients["output_weights"])
        for member, weights in enumerate(named["output_weights"]):
            np.dot(by_outputs[member], weights.T, out=last[member])
        delta = hidden[-1]
        for layer in reversed(range(len(self._widths))):
            delta = activations[layer].backward(delta, gradients[f"members_{layer}"])
            gradients[f"members_{layer}"][0] *= self._scales[layer]
            if layer:
                np.dot(hidden[layer - 1].T, delta, out=gradients[f"weights_{layer}"])
                delta = np.dot(delta, named[f"weights_{layer}"].T, out=hidden[layer - 1])
        self.row_gradients = self._embeddings.backward(gradients, lookup, delta)
        return loss, self._gradient

    def _members_loss(self, outputs: np.ndarray, minibatch: DataSet) -> tuple[float, np.ndarray]:
        """The mean of the members' losses, and its gradient by their outputs. The noise takes note of it."""
        labels, architecture = np.concatenate([minibatch.labels] * self._members), self._architecture
        losses, delta = self._loss(outputs.reshape(len(labels), -1), labels)
        shares = np.reshape(1 if minibatch.weights is None else minibatch.weights, (-1, 1)) / len(labels)
        if architecture.label_smoothing:
            spread = architecture.label_smoothing * smoothing_derivatives(delta, labels)
            self._smoothing_loss = float((spread.reshape(outputs.shape) * outputs * shares).sum())
            delta += spread
        loss, delta = float((losses.reshape(self._members, -1) * shares.T).sum()), delta.reshape(outputs.shape)
        delta *= shares
        if architecture.prior_loss > 0 and math.isfinite(loss):
            self._note_noise(min(loss / architecture.prior_loss, 4))
        return loss, delta

    def penalty(self) -> float:
        """What smoothing the labels added to the latest minibatch's loss."""
        return self._smoothing_loss

    def _pass(
        self, features: Matrix, random: np.random.Generator | None
    ) -> tuple[Lookup, list[Activation], list[np.ndarray], np.ndarray]:
        """Each layer's activation with what it gave, and each member's outputs. ``random`` is for training."""
        named, rows = self.named_parameters, features.shape[0]
        lookup = self._embeddings.look_up(features.astype(self._flat.dtype, copy=False), random)
        x, activations, hidden = self._embeddings.forward(named, lookup), [], []
        for layer, width in enumerate(self._widths):
            gains, biases, scales = named[f"members_{layer}"]
            run = 1 if layer else self._architecture.embedding_size  # An embedding is left out as a whole.
            masks = dropout_masks(random, self.dropout, self._members * rows, width, run)
            products = np.dot(x, named[f"weights_{layer}"]) if layer else x
            activations.append(Activation(products, gains * self._scales[layer], biases, scales, *masks))
            hidden.append(x := activations[-1].forward())
        outputs = x.reshape(self._members, rows, width) @ named["output_weights"]
        return lookup, activations, hidden, outputs * self._output_scale + named["output_bias"]


def _log_mean_exp(logs: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(logs, axis=0) - math.log(logs.shape[0])
