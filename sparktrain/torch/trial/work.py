"""Measures of a module that ``"auto"`` chooses by. None of them depends on which rows the sample has."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from sparktrain.data.dataset import Matrix, MultiDataSet, Rows
from sparktrain.torch.networks.network import inputs_of
from sparktrain.torch.tables import Table
from sparktrain.torch.trial.padding import resized

_PLACES = 16  # Rows of unequal length are measured at this one, so that the count does not depend on the sample.


def products(module: nn.Module, run: Callable[..., object], sample: Rows) -> float:
    """The multiplications by weights for a row or, where rows differ in length, for one of a row's places.

    Each of a layer's matrices counts once for each vector that the layer gives, and each at least once for a row.
    """
    (features, places), counts = _at_one_length(sample), dict[nn.Module, float]()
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


def last_layer(module: nn.Module, run: Callable[..., object], sample: Rows) -> tuple[str, float] | None:
    """The last linear layer that runs, if it trains, and the sum of its inputs' absolute values for a made-up row.

    Adam moves each of that layer's outputs by up to the rate times this sum.
    """
    (features, _), calls = _at_one_length(sample), list[tuple[str, float]]()

    def note(name: str, layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        calls.append((name, float(inputs[0].abs().sum(-1).mean())))

    with ExitStack() as hooks, torch.no_grad(), suppress(Exception):  # A module may refuse such values.
        for name, layer in module.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        if isinstance(features, MultiDataSet):
            run(replace(features, features={name: _made_up(own) for name, own in features.features.items()}))
        else:
            run(_made_up(features))
        name, size = calls[-1]
        if name and size > 0 and module.get_parameter(f"{name}.weight").requires_grad:
            return name, size
    return None


def _at_one_length(sample: Rows) -> tuple[Matrix | MultiDataSet, int]:
    """The sample's inputs, and how many places each row then has."""
    features = inputs_of(sample)
    return (
        (resized(features, _PLACES, _PLACES), _PLACES) if getattr(features, "features_masks", None) else (features, 1)
    )


def _made_up(values: Any) -> np.ndarray:
    is_float = values.dtype.kind == "f"
    made_up = np.random.default_rng(0).standard_normal(values.shape) if is_float else np.ones(values.shape)
    return made_up.astype(values.dtype)
