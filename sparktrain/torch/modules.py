"""Sorting a module's tensors into what is trained, what is averaged and what stays."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn


def require_no_keras(module: object) -> None:
    """Refuse a Keras layer. On its torch backend it is a torch module, but ignores ``train()`` and regularizers."""
    for layer in module.modules() if isinstance(module, nn.Module) else [module]:
        if any(kind.__module__.partition(".")[0] in ("keras", "tf_keras") for kind in type(layer).__mro__):
            raise TypeError(
                f"{type(layer).__name__} is Keras's, which TorchModel would train wrongly. Compile the Keras model "
                "under KERAS_BACKEND=torch, and pass it to sparktrain.keras.KerasModel."
            )


def trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that require a gradient, by name. A tied one appears once."""
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def placeholder_for(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros of that shape and type, which take no memory. A small or unusual tensor stays as it is."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_floating_point()
    return tensor.new_zeros(()).expand(tensor.shape) if is_plain and tensor.numel() > 64 else tensor


def trained_shapes(module: nn.Module) -> list[torch.Size]:
    return [parameter.shape for parameter in trained_parameters(module).values() if not nn.parameter.is_lazy(parameter)]


def frozen_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if not parameter.requires_grad}


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers in the state dict. The others are constants or caches, which the module makes for itself."""
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved}


def named_shapes(tensors: Mapping[str, torch.Tensor]) -> list[list[object]]:
    """Each tensor's name and shape, in lists, as JSON gives them back."""
    return [[name, list(tensor.shape)] for name, tensor in tensors.items()]


def frozen_in_eval(module: nn.Module) -> list[nn.Module]:
    """Layers that were frozen and put in eval mode inside a module in train mode, as batch norm is for fine-tuning."""

    def is_frozen(layer: nn.Module) -> bool:
        return bool(own := list(layer.parameters(recurse=False))) and not any(
            parameter.requires_grad for parameter in own
        )

    return [layer for layer in module.modules() if module.training and not layer.training and is_frozen(layer)]


def stray_parameters(loss: torch.Tensor, module: nn.Module) -> list[torch.Tensor]:
    """The parameters that the gradient of ``loss`` would reach, and that are not the module's."""
    own, seen, pending = set(map(id, module.parameters())), set(), [loss.grad_fn]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    leaves = (getattr(step, "variable", None) for step in seen)
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and id(leaf) not in own]
