"""How a minibatch reaches a module, and which part of what it returns is the outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sparktrain.data.dataset import MultiDataSet
from sparktrain.torch.devices import to_tensor, to_tensors

Tensors = dict[str, torch.Tensor]


def caller(module: nn.Module, *, ignores_masks: bool = False) -> Callable[[Tensors, Tensors], Any]:
    """A function that passes named inputs, and each mask that ``forward`` has a ``<name>_mask`` parameter for."""
    parameters = _parameters(module)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    required = [
        each for each in parameters.values() if each.default is each.empty and each.kind is not each.VAR_KEYWORD
    ]

    def call(inputs: Tensors, masks: Tensors) -> Any:
        masks = {_mask_name(name, parameters): mask for name, mask in masks.items()}
        wanted = {name: mask for name, mask in masks.items() if name in parameters and not ignores_masks}
        if all(name in parameters for name in inputs) or (takes_any and all(each.name in inputs for each in required)):
            return module(**{**wanted, **inputs})
        if len(inputs) == 1:
            return module(*inputs.values(), **wanted)
        if len(required) == 1:
            return module({**masks, **inputs})
        raise TypeError(
            f"features names the inputs {list(inputs)}, but {type(module).__name__}.forward takes {list(parameters)}. "
            "Use the names of its parameters as the keys of features."
        )

    return call


def unused_masks(module: nn.Module, features: MultiDataSet) -> list[str]:
    """The padded inputs whose padding the module has no way to tell from values."""
    parameters = _parameters(module)
    takes_a_dict = len(features.features) > 1 and not set(features.features) & set(parameters)
    if takes_a_dict or any("mask" in name or "length" in name for name in features.features):
        return []
    return [name for name in features.features_masks if _mask_name(name, parameters) not in parameters]


def _parameters(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.forward).parameters


def _mask_name(name: str, parameters: Mapping[str, Any]) -> str:
    """Hugging Face's models have their own name for the mask of ``input_ids``."""
    return "attention_mask" if name == "input_ids" and "attention_mask" in parameters else f"{name}_mask"


def run(module: nn.Module, features: Any, device: torch.device, call: Callable[[Tensors, Tensors], Any]) -> Any:
    if not isinstance(features, MultiDataSet):
        return module(to_tensor(features, device))
    return call(to_tensors(features.features, device), to_tensors(features.features_masks, device))


def select(returned: Any, output: Any, heads: Sequence[str] | None) -> Any:
    """One tensor or, for named labels, a dict of them."""
    if callable(output):
        returned = output(returned)
    elif output is not None:
        is_attribute = isinstance(output, str) and not isinstance(returned, Mapping)
        returned = getattr(returned, output) if is_attribute else returned[output]
    if not (heads and isinstance(returned, Mapping) and all(name in returned for name in heads)):
        returned = returned.get("logits", returned) if isinstance(returned, Mapping) else returned
    if heads is None:
        if isinstance(returned, torch.Tensor):
            return returned
    elif isinstance(returned, Mapping):
        if all(name in returned for name in heads):
            return {name: returned[name] for name in heads}
    elif len(each := [returned] if isinstance(returned, torch.Tensor) else returned) == len(heads):
        return dict(zip(heads, each, strict=True))
    found = f"the keys {list(returned)}" if isinstance(returned, Mapping) else f"a {type(returned).__name__}"
    wanted = "one tensor" if heads is None else f"a dict or tuple of the outputs {list(heads)}"
    raise TypeError(f"The module returns {found}, but the labels need {wanted}. Pass output= a key, index or function.")
