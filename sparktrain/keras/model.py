"""``KerasModel``: a compiled Keras model as a ``TorchModel``."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import torch

from sparktrain import checks
from sparktrain.data.dataset import MultiDataSet, Rows
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.preprocessing import Preprocess
from sparktrain.data.encoding.schema import Needs
from sparktrain.errors import DataError
from sparktrain.keras import blueprint, exporting, optimizers
from sparktrain.keras.module import KerasModule, inputs_of
from sparktrain.keras.network import KerasNetwork, losses_of, name_of
from sparktrain.models.base import OptimizerOfModule, Values
from sparktrain.models.row_table import RowTable
from sparktrain.models.signature import Signature
from sparktrain.models.stored import StoredTorchModel
from sparktrain.optim.base import Optimizer
from sparktrain.torch.devices import CPU, to_tensor, to_tensors
from sparktrain.torch.export.outputs import rescalings
from sparktrain.torch.model import TorchModel

_NORMALIZING = keras.layers.Normalization, keras.layers.Rescaling
_LOOKING_UP = keras.layers.Embedding, keras.layers.CategoryEncoding, keras.layers.Discretization
_OF_CLASSES = ("crossentropy", "hinge", "kldivergence", "dice", "tversky")


class KerasModel(TorchModel):
    """A compiled Keras 3 model. Training starts from a copy of its weights, so the model itself is never changed.

    It is trained by its own loss, with its regularizers. Unless the master has an ``optimizer``, it is also trained by
    its own optimizer's settings.

    Args:
        model: A compiled model that is built, as it is when it starts with a ``keras.Input``.
        task: ``"classification"`` or ``"regression"``, or a dict of them by output. Keras's own losses tell it.
        preprocess: As for a ``TorchModel``.
        device: As for a ``TorchModel``.
        custom_objects: Your own classes and functions by name, where they are not found in the model itself.
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        task: str | Mapping[str, str] | None = None,
        preprocess: Preprocess | None = None,
        device: str | torch.device = "auto",
        custom_objects: Mapping[str, Any] | None = None,
    ) -> None:
        blueprint.require_torch_backend()
        checks.instance("The model", model, keras.Model, "a Keras 3 model, made with `import keras`")
        if not model.built or not model.weights:
            raise ValueError("The Keras model has no weights yet. Start it with keras.Input, or call it on some rows.")
        if type(model).train_step is not keras.Model.train_step:
            raise ValueError(
                "The Keras model has its own train_step, which would not run. Override compute_loss instead."
            )
        module = KerasModule(model, dict(custom_objects or {}))
        self._take_over(module, task, preprocess, device)
        self._original: keras.Model | None = model

    def _take_over(
        self, module: KerasModule, task: Any, preprocess: Preprocess | None, device: str | torch.device
    ) -> None:
        """Read the losses and the optimizer from a stateless copy, which also proves that workers can build one."""
        model, self._original = module.stateless.model, None
        losses, layers = losses_of(model), blueprint.layers_of(model)
        takes_raw = (*_NORMALIZING, *(_LOOKING_UP if len(inputs_of(model)) == 1 else ()))
        self._normalizes = any(isinstance(layer, takes_raw) for layer in layers)
        self._is_float16 = any(layer.compute_dtype == "float16" for layer in layers)
        self.loss_names = {head: name_of(loss) for head, loss in losses.items()}
        self.declared_readings = {head: _reading(loss, self.loss_names[head]) for head, loss in losses.items()}
        self._has_loss = model.compiled and (
            any(loss is not None for loss in losses.values())
            or type(model).compute_loss is not keras.Model.compute_loss
        )
        tasks: dict[Any, str] = {head: _task(name) for head, name in self.loss_names.items()}
        TorchModel.__init__(self, module, task=task or tasks.get(None) or tasks, preprocess=preprocess, device=device)
        self._is_task_a_guess = task is None and not all(self.loss_names.values())
        self.compiled_optimizer: Optimizer | None = None
        self._refusal = "The Keras model has no optimizer. Compile it with one, or pass the master an optimizer=."
        optimizer = getattr(model, "optimizer", None)
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        self.clipping = getattr(optimizer, "clipnorm", None), getattr(optimizer, "clipvalue", None)
        try:
            self.compiled_optimizer = optimizer and optimizers.converted(optimizer)
        except ValueError as error:
            self._refusal = str(error)

    @classmethod
    def restored(cls, module: Any, **options: Any) -> TorchModel:
        if not isinstance(module, KerasModule):
            module = module if isinstance(module, keras.Layer) else module()
            module = cls(module).module
        model = object.__new__(cls)
        model._take_over(module, options["task"], options["preprocess"], options["device"])
        model.has_lost_its_loss = not model._has_loss
        return model

    def network_type(self, signature: Signature) -> type[KerasNetwork]:
        return KerasNetwork

    @property
    def needs(self) -> Needs:
        """Targets are not scaled, so that ``to_keras()`` gives them in their own units."""
        self.require_trainable()
        return super().needs._replace(
            may_scale_targets=False, may_have_own_loss=False, normalizes_itself=self._normalizes
        )

    def require_trainable(self) -> None:
        if not self._has_loss:
            raise ValueError("The Keras model has no loss. Call model.compile(optimizer=..., loss=...) first.")
        if self._is_float16:
            raise ValueError(
                "The Keras model computes in float16, whose small gradients vanish without the loss scaling that "
                'sparktrain lacks. Build it under keras.config.set_dtype_policy("mixed_bfloat16"), which needs none.'
            )

    def own_optimizer(self) -> Optimizer:
        if self.compiled_optimizer is None:
            raise ValueError(self._refusal)
        return self.compiled_optimizer

    def require_optimizer(self, optimizer: Optimizer | OptimizerOfModule) -> None:
        if isinstance(optimizer, OptimizerOfModule):
            raise TypeError("A torch optimizer would skip Keras's constraints. Compile the model with one of Keras's.")
        super().require_optimizer(optimizer)

    def bind(self, signature: Signature, sample: Rows, seed: int) -> TorchModel:
        unbound = copy.copy(self)
        unbound._original = None
        bound = TorchModel.bind(unbound, signature, sample, seed)
        if self._original is not None:
            _require_same_outputs(self._original, bound.module, sample)
        return bound

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_original": None}

    def stored(self) -> StoredTorchModel:
        return replace(super().stored(), class_name="keras.Model", is_keras=True)

    def for_export(self, encoder: Encoder) -> Encoder:
        return encoder.unscaled()

    def to_keras(
        self, encoder: Encoder, values: Values, tables: Sequence[RowTable], calibration: object
    ) -> keras.Model:
        module = self.trained_module(Signature.of(encoder), values, tables)
        assert isinstance(module, KerasModule)
        return exporting.with_scaling(module, encoder, rescalings(encoder, self.readings, calibration))

    to_torch = to_keras  # On this backend, a Keras model is a torch module.

    def __repr__(self) -> str:
        return f"KerasModel(task={self.task!r})"


def _task(name: str) -> str:
    return "classification" if not name or any(word in name for word in _OF_CLASSES) else "regression"


def _reading(loss: object, name: str) -> list[str]:
    takes_logits = getattr(loss, "from_logits", False)
    return [] if "crossentropy" not in name or takes_logits else ["sigmoid" if "binary" in name else "softmax"]


def _require_same_outputs(original: keras.Model, module: KerasModule, sample: Rows) -> None:
    """Refuse a model that its config does not rebuild, as when a user's layer leaves out one of its settings."""
    if not all(map(torch.equal, (weight.value.cpu() for weight in original.weights), module.tensors)):
        return  # It has been trained since.
    is_multi = isinstance(sample, MultiDataSet)
    inputs = module.structured(to_tensors(sample.features, CPU) if is_multi else to_tensor(sample.features, CPU))
    with torch.no_grad():
        theirs, ours = (keras.tree.flatten(call(inputs)) for call in (original, module.eval().call))
    if not all(torch.allclose(a.cpu(), b, 1e-2, 1e-3) for a, b in zip(theirs, ours, strict=True)):
        raise DataError(
            "The Keras model gives other outputs once it is built again from its config, as workers build it. Have "
            "get_config of your own layers give all their settings, and keep their state in weights."
        )
