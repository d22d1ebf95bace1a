"""An ensemble of perceptrons on embedded columns, which are trained side by side."""

from __future__ import annotations

import math
from itertools import pairwise
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from sparktrain.data import dataset
from sparktrain.data.batch import Batch
from sparktrain.data.dataset import DataSet
from sparktrain.data.heads.losses.classification import smoothing_derivatives
from sparktrain.data.symbolic import Array
from sparktrain.models.base import named_views
from sparktrain.models.layers import NoiseFollowingNetwork
from sparktrain.models.signature import Signature
from sparktrain.models.tabular.architecture import Architecture
from sparktrain.models.tabular.embeddings import Embeddings, Lookup, Parameters
from sparktrain.models.tabular.members import Activation, Dropout
from sparktrain.models.tabular.monotone import UNITS, MonotonePass
from sparktrain.optim.matrices import Matrices, Matrix

_ROWS_AT_ONCE = 512  # In predicting, so that the members' activations stay in the CPU's cache.
# A layer's products are multiplied by these over the root of its inputs. One rate then suits layers of any width.
_HIDDEN_SCALE, _OUTPUT_SCALE = 6.0, 4.0
# Under dropout, a useless unit's scale and output weights pull each other to zero. Below this they are set to it, as
# their products would be denormal floats, which make a step several times slower on Intel's CPUs.
_FADED = 1e-6
# No one strength suits every table, so the networks differ. Each has its share of the dropout for embeddings, of the
# dropout for hidden units, and of the embeddings' penalty.
_SHARES = ((0, 0, 0), (0, 1, 1), (0.25, 0.25, 0), (1, 1, 1), (0, 0, 1), (0, 1, 0), (0.25, 0.25, 1), (1, 1, 0))


class _Weights(NamedTuple):
    """The parameters in the form in which the forward pass uses them."""

    tables: Parameters
    layers: list[tuple[np.ndarray | None, np.ndarray, np.ndarray, np.ndarray]]  # Matrices, gains, biases and scales.


class _Pass(NamedTuple):
    """Each member's outputs, with what the backward pass needs."""

    outputs: Array
    lookups: list[Lookup]
    vectors: Array
    activations: list[Activation]
    hidden: list[Array]
    monotone: MonotonePass | None


class TabularNetwork(NoiseFollowingNetwork):
    """A member has its own gain, bias and scale for each embedded input and hidden unit, and its own output layer.

    The members of one network share its embeddings and its hidden matrices. Each member learns from its own loss, and
    they predict together. The one buffer is the noise: the recent loss as a share of the prior's. With no ``dropout``
    given, the rate follows it, and each network takes its own share of that rate.
    """

    _smoothing_loss = 0.0
    _frozen: _Weights | None = None

    def __init__(
        self, architecture: Architecture, signature: Signature, dropout: float | None, dtype: type = np.float32
    ) -> None:
        self._architecture, self._dropout = architecture, dropout
        self._layout, self._head = signature.layout, signature.head
        self._loss, self._members = signature.head.loss, architecture.ensemble_size
        self._networks, self._ramps = architecture.networks, architecture.ramps
        self._embeddings = Embeddings(architecture, signature)
        varies = dropout is None and self._networks > 1
        self._shares = np.resize(_SHARES if varies else (1, 1, 0), (self._networks, 3))
        self._penalties = np.zeros(self._networks)  # Those of the latest step.
        outputs = signature.outputs + (0 if self._ramps is None else UNITS)
        self._widths = widths = [self._embeddings.width, *architecture.hidden_layer_sizes]
        self._scales = [1.0, *(_HIDDEN_SCALE / math.sqrt(width) for width in widths[:-1])]
        self._output_scale = _OUTPUT_SCALE / math.sqrt(widths[-1])
        hidden = {
            f"weights_{layer}": (self._networks * inputs, units)
            for layer, (inputs, units) in enumerate(pairwise(widths), start=1)
        }
        shapes = {
            **self._embeddings.shapes,
            **hidden,
            **{f"members_{layer}": (3, self._members, width) for layer, width in enumerate(widths)},
            **({} if self._ramps is None else MonotonePass.shapes(self._ramps, self._members, signature.outputs)),
            "output_weights": (self._members, widths[-1], outputs),
            "output_bias": (outputs,),
        }
        self._flat = np.zeros(sum(map(math.prod, shapes.values())), dtype)
        self._gradient, self._noise = np.empty_like(self._flat), np.zeros(1, np.float32)
        self.named_parameters = MappingProxyType(named_views(self._flat, shapes))
        self._gradients = named_views(self._gradient, shapes)
        self._factors = self._flat[sum(map(math.prod, (self._embeddings.shapes | hidden).values())) :]
        self.hidden_matrices = Matrices(
            Matrix(start, matrix.rows // self._networks, matrix.columns)
            for matrix in Matrices.named(list(hidden), shapes)
            for start in range(matrix.start, matrix.stop, (matrix.stop - matrix.start) // self._networks)
        )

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
        named["output_bias"][-len(self._architecture.prior) :] = self._architecture.prior
        if self._ramps is not None:
            MonotonePass.initialize(named, random)

    def first_tables(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        return self._embeddings.first_tables(random)

    @property
    def dropout(self) -> float:
        """The dropout rate, which rises with the table's noise.

        Dropout raises the training loss, from which the noise is measured. The cap ends that feedback.
        """
        excess = float(self._noise[0]) - self._architecture.tolerated_noise
        return min(max(0.6 * excess, 0), 0.3) if self._dropout is None else self._dropout

    def freeze(self) -> None:
        self._frozen = self._weights()

    def _weights(self) -> _Weights:
        named, layers = self.named_parameters, []
        for layer, scale in enumerate(self._scales):
            gains, biases, scales = named[f"members_{layer}"][:, :, None]
            matrices = named[f"weights_{layer}"].reshape(self._networks, -1, gains.shape[2]) if layer else None
            layers.append((matrices, gains * scale, biases, scales))
        return _Weights(self._embeddings.tables(named), layers)

    def forward(self, features: Batch | dataset.Matrix) -> Array:
        batch, weights = Batch.of(features, self._layout), self._frozen or self._weights()
        if batch.is_symbolic or len(batch) <= _ROWS_AT_ONCE:
            return self._head.mean_of_members(self._pass(weights, batch, None).outputs)
        parts = (batch[start : start + _ROWS_AT_ONCE] for start in range(0, len(batch), _ROWS_AT_ONCE))
        return np.vstack([self._head.mean_of_members(self._pass(weights, part, None).outputs) for part in parts])

    def _pass(self, weights: _Weights, batch: Batch, random: np.random.Generator | None) -> _Pass:
        """The one forward pass. ``random`` is for training."""
        lookups, activations, hidden = self._embeddings.look_up(batch, random), [], []
        x, vectors = self._embeddings.forward(weights.tables, batch, lookups)
        rates = None if random is None else self.dropout * self._shares
        for matrices, gains, biases, scales in weights.layers:
            products, run = x, self._architecture.embedding_size  # An embedding is left out as a whole.
            if matrices is not None:
                products, run = self._by_network(x) @ matrices, 1
                products = products.reshape(self._members, -1, matrices.shape[2])
            dropout = None
            if random is not None and rates is not None:
                rows, width = self._members * products.shape[1], products.shape[2]
                dropout = Dropout.drawn(random, rates[:, int(matrices is not None)], rows, width, run)
            activations.append(Activation(products, gains, biases, scales, dropout))
            hidden.append(x := activations[-1].forward())
        outputs = x @ weights.tables["output_weights"] * self._output_scale + weights.tables["output_bias"]
        if self._ramps is None:
            return _Pass(outputs, lookups, vectors, activations, hidden, None)
        monotone = MonotonePass.forward(weights.tables, self._ramps.of(batch.numbers), outputs)
        return _Pass(monotone.outputs, lookups, vectors, activations, hidden, monotone)

    def _by_network(self, of_members: Array) -> Array:
        """Stack the rows of each network's members."""
        return of_members.reshape(self._networks, -1, of_members.shape[2])

    def loss_and_gradient(self, minibatch: DataSet) -> tuple[float, np.ndarray]:
        named, gradients = self.named_parameters, self._gradients
        self._factors[np.abs(self._factors) < _FADED] = 0
        weights = self._weights()
        self._penalties = self._architecture.shrinkage * self.dropout / self._networks * self._shares[:, 2]
        done = self._pass(weights, Batch.of(minibatch.features, self._layout), self.random)
        loss, by_outputs = self._members_loss(done.outputs, minibatch)
        if done.monotone:
            by_outputs = done.monotone.backward(named, gradients, by_outputs)
        by_outputs.sum(axis=(0, 1), out=gradients["output_bias"])
        by_outputs *= self._output_scale
        delta = done.hidden[-1]
        np.matmul(delta.transpose(0, 2, 1), by_outputs, out=gradients["output_weights"])
        for member, own in enumerate(named["output_weights"]):
            np.dot(by_outputs[member], own.T, out=delta[member])
        for layer in reversed(range(len(self._widths))):
            delta = done.activations[layer].backward(delta, gradients[f"members_{layer}"])
            gradients[f"members_{layer}"][0] *= self._scales[layer]
            if (matrices := weights.layers[layer][0]) is not None:
                inputs, by_products = map(self._by_network, (done.hidden[layer - 1], delta))
                np.matmul(
                    inputs.transpose(0, 2, 1), by_products, out=gradients[f"weights_{layer}"].reshape(matrices.shape)
                )
                np.matmul(by_products, matrices.transpose(0, 2, 1), out=inputs)
                delta = done.hidden[layer - 1]
        self.row_gradients = self._embeddings.backward(gradients, done.lookups, done.vectors, delta)
        if self._penalties.any():
            self._embeddings.shrink(named, gradients, self._penalties)
        return loss, self._gradient

    def _members_loss(self, outputs: np.ndarray, minibatch: DataSet) -> tuple[float, np.ndarray]:
        """The mean of the members' losses, and its gradient by their outputs. The noise takes note of it."""
        labels, architecture = np.concatenate([minibatch.labels] * self._members), self._architecture
        if self._head.query is None:
            losses, delta = self._loss(outputs.reshape(len(labels), -1), labels)
        else:  # Two members' rows must not join in one query.
            losses, delta = map(
                np.concatenate, zip(*(self._loss(own, minibatch.labels) for own in outputs), strict=True)
            )
        shares = np.reshape(1 if minibatch.weights is None else minibatch.weights, (-1, 1)) / len(labels)
        if architecture.label_smoothing:
            spread = architecture.label_smoothing * smoothing_derivatives(delta, labels)
            self._smoothing_loss = float((spread.reshape(outputs.shape) * outputs * shares).sum())
            delta += spread
        losses = (losses.reshape(self._members, -1) * shares.T).sum(axis=0)
        loss, delta = float(losses.sum()), delta.reshape(outputs.shape)
        delta *= shares
        if architecture.prior_loss > 0 and math.isfinite(loss):
            self._note_noise(min(self._head.typical(losses * len(losses)) / architecture.prior_loss, 4))
        return loss, delta

    def penalty(self) -> float:
        """What smoothing the labels and shrinking the embeddings added to the latest minibatch's loss."""
        return self._smoothing_loss + self._embeddings.penalty(self.named_parameters, self._penalties)
