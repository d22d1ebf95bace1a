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


def clone(module: nn.Module, replacement: Callable[[str, torch.Tensor], torch.Tensor]) -> nn.Module:
    """A copy whose parameters and buffers hold what ``replacement`` gives for each. Tied ones stay tied."""
    memo: dict[int, object] = {}
    for name, parameter in module.named_parameters():
        memo[id(parameter)] = nn.Parameter(replacement(name, parameter.detach()), parameter.requires_grad)
    for name, buffer in module.named_buffers():
        memo[id(buffer)] = replacement(name, buffer.detach())
    return copy.deepcopy(module, memo)
