"""What Keras's own training step does beyond a torch module's: its losses, its clipping and its constraints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import torch
from torch.nn import functional as F

from sparktrain.data.dataset import Matrix, MultiDataSet, Rows
from sparktrain.errors import DataError
from sparktrain.keras.module import KerasModule
from sparktrain.optim.base import Optimizer, Updater
from sparktrain.torch.calling import ByHead, for_head
from sparktrain.torch.devices import make_current, to_tensor, to_tensors
from sparktrain.torch.networks.network import TorchNetwork, labels_of
from sparktrain.torch.optim.updater import TorchGradient


def name_of(loss: object) -> str:
    """The name of one of Keras's own losses, in lower case and without underscores. It is empty for the user's own."""
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    own = loss if hasattr(loss, "__name__") else type(loss)
    return own.__name__.replace("_", "").lower() if own.__module__.startswith("keras.") else ""


def losses_of(model: keras.Model) -> dict[str | None, Any]:
    """The compiled losses by the output's name, or under ``None`` if there is one for all."""
    loss = getattr(model, "loss", None)
    if isinstance(loss, list | tuple):
        loss = dict(zip(getattr(model, "output_names", None) or map(str, range(len(loss))), loss, strict=True))
    if isinstance(loss, Mapping):
        return dict(loss) if len(loss) > 1 else {None: next(iter(loss.values()))}
    return {None: loss}


class KerasNetwork(TorchNetwork):
    module: KerasModule
    _model: Any
    _clips = False

    def require_separable(self, is_training: bool) -> None:
        """Always refuse, because Keras's losses read what its layers kept of the one latest call."""
        raise DataError(
            "The rows differ in length, and padding changes the Keras model's outputs. Give the Embedding "
            "mask_zero=True or start with a Masking layer, and use layers that take a mask. Or give all rows one "
            "length before the fit."
        )

    def run(self, features: Matrix | MultiDataSet, *, is_training: bool = False, autocast: bool = False) -> ByHead:
        make_current(self.device)
        if self.module.training != is_training:
            self.module.train(is_training)
        is_multi = isinstance(features, MultiDataSet)
        given = to_tensors(features.features, self.device) if is_multi else to_tensor(features, self.device)
        inputs = self.module.structured(given)
        returned = self.module.call(inputs)
        heads = self.module.heads_of(returned, self._head_keys)
        return _Outputs(zip(heads, keras.tree.flatten(returned), strict=True), inputs, returned)

    def mean_loss(self, outputs: ByHead, rows: Rows, whole: Rows | None = None) -> torch.Tensor:
        assert isinstance(outputs, _Outputs) and whole is None
        labels, masks = labels_of(rows), getattr(rows, "labels_masks", {})
        targets, weights = [], []
        for head, own in outputs.items():
            name = next(iter(labels)) if head is None else head
            targets.append(self._targets(head, to_tensor(labels[name], self.device), own))
            weights.append(
                None
                if (of_head := _weights(rows.weights, masks.get(name))) is None
                else to_tensor(of_head, self.device)
            )
        if any(of_head is not None for of_head in weights):
            weights = [torch.ones(len(rows), device=self.device) if of_head is None else of_head for of_head in weights]
        y, weight = (keras.tree.pack_sequence_as(outputs.returned, flat) for flat in (targets, weights))
        with keras.device(str(self.device)):
            model = self.module.stateless.model
            weight = None if weights[0] is None else weight
            return model._compute_loss(outputs.inputs, y, outputs.returned, weight, self.module.training)

    def _targets(self, head: str | None, labels: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        """The labels in the form that the loss takes. Class indices become one-hot for the losses that want that."""
        if labels.numel() == outputs.numel():
            return labels.reshape(outputs.shape).float()
        name = self._model.loss_names.get(head, self._model.loss_names.get(None))
        if labels.is_floating_point() or not name or name.startswith("sparse"):
            return labels
        return F.one_hot(labels.long(), outputs.shape[-1]).float()

    def readings(self, rows: Rows) -> dict[str | None, list[str]]:
        """As for any module, but a cross-entropy's ``from_logits`` decides where the trial finds no probabilities."""
        readings = super().readings(rows)
        for head, reading in readings.items():
            declared = self._model.declared_readings.get(head, self._model.declared_readings.get(None))
            found = [step for step in reading if step != "classes_first"]
            readings[head] = found or (declared if for_head(self._model.task, head) == "classification" else [])
        return readings

    def loss_and_gradient(self, minibatch: Rows) -> tuple[torch.Tensor, TorchGradient]:
        loss, gradient = super().loss_and_gradient(minibatch)
        norm, value = self._model.clipping if self._clips else (None, None)
        for own in gradient.values():
            if norm:
                own *= norm / torch.linalg.vector_norm(own).clamp(min=norm)
            if value:
                own.clamp_(-value, value)
        return loss, gradient

    def updater(self, optimizer: Optimizer, state: np.ndarray | None) -> Updater:
        updater, self._clips = super().updater(optimizer, state), _are_alike(optimizer, self._model.compiled_optimizer)
        pairs = zip(self.module.stateless.weights, self.module.tensors, strict=True)
        constrained = [
            (weight.constraint, tensor) for weight, tensor in pairs if weight.constraint and weight.trainable
        ]
        if constrained:
            step = updater.step

            def constrained_step(gradient: Any, rate: float, count: int) -> None:
                step(gradient, rate, count)
                with torch.no_grad(), keras.device(str(self.device)):
                    for constraint, tensor in constrained:
                        tensor.copy_(constraint(tensor))

            updater.step = constrained_step  # type: ignore[method-assign]
        return updater


def _are_alike(optimizer: Optimizer, compiled: Optimizer | None) -> bool:
    """Whether the settings are equal. The classes may differ, as a checkpoint may hold the compiled one as another."""
    return compiled is not None and vars(optimizer) == vars(compiled)


class _Outputs(dict[str | None, torch.Tensor]):
    """Outputs by head, with the model's inputs and returned value in the structures that its loss takes."""

    def __init__(self, by_head: Any, inputs: Any, returned: Any) -> None:
        super().__init__(by_head)
        self.inputs, self.returned = inputs, returned


def _weights(of_rows: np.ndarray | None, mask: np.ndarray | None) -> np.ndarray | None:
    """Keras's sample weights for the rows' weights and a mask.

    Keras divides by all the places, so those that the mask keeps are weighted up to give their own mean.
    """
    if mask is None:
        return of_rows
    weights = mask * np.float32(mask.size / max(mask.sum(), 1))
    return weights if of_rows is None else weights * of_rows.reshape(-1, *[1] * (mask.ndim - 1))
