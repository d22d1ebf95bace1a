"""How a minibatch reaches a module, and which part of what it returns is the outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sparktrain.data.dataset import Matrix, MultiDataSet
from sparktrain.torch.devices import to_tensor, to_tensors

Output = str | int | Callable[[Any], object] | None  # The option ``output``.
ByHead = dict[str | None, torch.Tensor]  # Labels without a name have their one output under ``None``.


def caller(
    module: nn.Module, device: torch.device, *, ignores_masks: bool = False
) -> Callable[[Matrix | MultiDataSet], object]:
    """A function that passes the inputs, and each mask that ``forward`` has a ``<name>_mask`` parameter for."""
    parameters = inspect.signature(module.forward).parameters
    named = [parameter for parameter in parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
    takes_kwargs, required = (
        len(named) < len(parameters),
        [parameter.name for parameter in named if parameter.default is parameter.empty],
    )

    def call(features: Matrix | MultiDataSet) -> object:
        if not isinstance(features, MultiDataSet):
            return module(to_tensor(features, device))
        inputs, masks = to_tensors(features.features, device), to_tensors(features.features_masks, device)
        masks = {_mask_name(name, parameters): mask for name, mask in masks.items()}
        wanted = {name: mask for name, mask in masks.items() if name in parameters and not ignores_masks}
        if inputs.keys() <= parameters.keys() or (takes_kwargs and inputs.keys() >= set(required)):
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


def for_head(setting: Any, head: str | None) -> Any:
    """One head's value of an option that is either one for all heads or a dict by head."""
    return setting.get(head) if isinstance(setting, Mapping) else setting


def _mask_name(name: str, parameters: Mapping[str, inspect.Parameter]) -> str:
    """The parameter that takes an input's mask. Hugging Face's models have their own name for that of ``input_ids``."""
    return "attention_mask" if name == "input_ids" and "attention_mask" in parameters else f"{name}_mask"


def select(returned: Any, output: Output, heads: Sequence[str] | None) -> ByHead:
    """Pick each head's tensor from what the module returned, by the option ``output``."""
    if callable(output):
        returned = output(returned)
    elif isinstance(output, str) and not isinstance(returned, Mapping):
        returned = getattr(returned, output)
    elif output is not None:
        returned = returned[output]
    if not (heads and isinstance(returned, Mapping) and all(name in returned for name in heads)):
        returned = returned.get("logits", returned) if isinstance(returned, Mapping) else returned
    if heads is None:
        if isinstance(returned, torch.Tensor):
            return {None: returned}
    elif isinstance(returned, Mapping):
        if all(name in returned for name in heads):
            return {name: returned[name] for name in heads}
    elif len(in_order := [returned] if isinstance(returned, torch.Tensor) else returned) == len(heads):
        return dict(zip(heads, in_order, strict=True))
    found = described(returned)
    wanted = "one tensor" if heads is None else f"a dict or tuple of the outputs {list(heads)}"
    raise TypeError(f"The module returns {found}, but the labels need {wanted}. Pass output= a key, index or function.")


def described(returned: object) -> str:
    if isinstance(returned, torch.Tensor):
        return f"a Tensor of the shape {tuple(returned.shape)}"
    return f"the keys {list(returned)}" if isinstance(returned, Mapping) else f"a {type(returned).__name__}"
