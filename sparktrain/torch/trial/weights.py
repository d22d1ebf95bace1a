"""A module with other weights for a while, to see what it could compute once it is trained."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from sparktrain.torch.modules import trained_parameters


@contextmanager
def replaced_weights(module: nn.Module, replacement: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Inside, each trained parameter holds what ``replacement`` gives for it, and no gradient is recorded.

    A row table's placeholder is one row that is repeated, and stays so.
    """
    originals = [(parameter, parameter.data) for parameter in trained_parameters(module).values()]
    try:
        for parameter, values in originals:
            is_placeholder = values.dim() == 2 and not values.stride(0)
            parameter.data = replacement(values[:1] if is_placeholder else values).expand_as(values)
        with torch.no_grad():
            yield
    finally:
        for parameter, values in originals:
            parameter.data = values


def without_zeros(weights: torch.Tensor) -> torch.Tensor:
    """Noise for a layer that starts at zero, which would hide what the module computes once it is trained."""
    return weights if weights.any() else torch.randn_like(weights) / 10
