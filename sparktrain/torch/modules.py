"""Copying modules, and sorting their tensors into what is trained, what is averaged and what stays."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import nn


def trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """A tied parameter appears once."""
    return {name: each for name, each in module.named_parameters() if each.requires_grad}


def frozen_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in module.named_parameters() if not each.requires_grad}


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers in the state dict. The others are constants or caches, which the module makes for itself."""
    saved = module.state_dict().keys()
    return {name: each for name, each in module.named_buffers() if name in saved}


def frozen_in_eval(module: nn.Module) -> list[nn.Module]:
    """Layers that were frozen and put in eval mode inside a module in train mode, as batch norm is for fine-tuning."""

    def is_frozen(layer: nn.Module) -> bool:
        return bool(own := list(layer.parameters(recurse=False))) and not any(each.requires_grad for each in own)

    return [layer for layer in module.modules() if module.training and not layer.training and is_frozen(layer)]


def copied(module: nn.Module, memo: dict[int, object] | None = None) -> nn.Module:
    """deepcopy refuses tensors that were computed from parameters, such as those that weight norm keeps."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = {id(each): each.detach() for each in attributes if isinstance(each, torch.Tensor) and not each.is_leaf}
    return copy.deepcopy(module, {**computed, **(memo or {})})


def clone(module: nn.Module, replacement: Callable[[str, torch.Tensor], torch.Tensor]) -> nn.Module:
    """A copy whose parameters and buffers hold what ``replacement`` gives for each. Tied ones stay tied."""
    memo: dict[int, object] = {}
    for name, parameter in module.named_parameters():
        memo[id(parameter)] = nn.Parameter(replacement(name, parameter.detach()), parameter.requires_grad)
    for name, buffer in module.named_buffers():
        memo[id(buffer)] = replacement(name, buffer.detach())
    return copied(module, memo)
