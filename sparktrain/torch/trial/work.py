"""How much arithmetic a row takes, which the automatic rounds weigh against the size of the state."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from sparktrain.data.dataset import Rows
from sparktrain.torch.networks.network import inputs_of
from sparktrain.torch.tables import Table
from sparktrain.torch.trial.padding import resized

_PLACES = 16  # Rows of unequal length are measured at this one, so that the count does not depend on the sample.


def products(module: nn.Module, run: Callable[..., object], sample: Rows) -> float:
    """The multiplications by weights for a row or, where rows differ in length, for one of a row's places.

    Each of a layer's matrices counts once for each vector that the layer gives, and each at least once for a row.
    """
    features, places, counts = inputs_of(sample), 1, dict[nn.Module, float]()
    if getattr(features, "features_masks", None):
        features, places = resized(features, _PLACES, _PLACES), _PLACES
    sizes = {
        layer: sum(weights.numel() for weights in layer.parameters(recurse=False) if weights.dim() > 1)
        for layer in module.modules()
        if not isinstance(layer, Table)
    }

    def count(layer: nn.Module, inputs: object, returned: object) -> None:
        first = next((leaf for leaf in tree_leaves(returned) if isinstance(leaf, torch.Tensor) and leaf.dim()), None)
        if first is not None:
            width = getattr(layer, "out_channels", first.shape[-1])
            counts[layer] = counts.get(layer, 0) + first.numel() / max(width, 1) / len(sample)

    with ExitStack() as hooks, torch.no_grad(), suppress(Exception):  # A module may refuse that length.
        for layer in (layer for layer in sizes if sizes[layer]):
            hooks.enter_context(layer.register_forward_hook(count))
        run(features)
    return sum(size * counts.get(layer, places) for layer, size in sizes.items()) / places
