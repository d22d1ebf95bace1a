"""How a minibatch reaches a module, and how its outputs reach the loss."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from sparktrain.data.dataset import MultiDataSet
from sparktrain.torch.devices import to_tensor, to_tensors

Tensors = dict[str, torch.Tensor]
REGRESSION_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss)


def caller(module: nn.Module) -> Callable[[Tensors, Tensors], Any]:
    """A function that passes named inputs, and each mask that ``forward`` has a ``<name>_mask`` parameter for."""
    parameters = inspect.signature(module.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    required = [
        each for each in parameters.values() if each.default is each.empty and each.kind is not each.VAR_KEYWORD
    ]

    def call(inputs: Tensors, masks: Tensors) -> Any:
        masks = {f"{name}_mask": mask for name, mask in masks.items()}
        wanted = {name: mask for name, mask in masks.items() if name in parameters}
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


def run(module: nn.Module, call: Callable[[Tensors, Tensors], Any], features: Any, device: torch.device) -> Any:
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


def head_loss(
    loss: Any, task: str, outputs: torch.Tensor, labels: torch.Tensor, mask: torch.Tensor | None, weights: Any
) -> torch.Tensor:
    """The mean loss over the rows, or over the places that ``mask`` keeps."""
    outputs = outputs.float()
    if mask is not None:
        mask = mask.bool()
        if outputs.shape[: mask.dim()] != mask.shape:
            raise ValueError(
                f"The outputs have the shape {tuple(outputs.shape)}, but the labels {tuple(labels.shape)}."
            )
        weights = None if weights is None else weights.view(-1, *[1] * (mask.dim() - 1)).expand_as(mask)[mask]
        outputs, labels = outputs[mask], labels[mask]
        if not len(labels):
            return outputs.sum()
    usual: Callable[..., torch.Tensor]
    if outputs.numel() == labels.numel():  # Equal shapes, so that the loss never broadcasts by accident.
        labels = labels.reshape(outputs.shape).float()
        usual = F.mse_loss if task == "regression" else F.binary_cross_entropy_with_logits
    elif task == "classification" and outputs.shape[:-1] == labels.shape:
        outputs, labels, usual = outputs.movedim(-1, 1), labels.long(), F.cross_entropy
    elif loss is None or has_reduction(loss):
        raise ValueError(
            f"The outputs have the shape {tuple(outputs.shape)}, but the labels {tuple(labels.shape)}. "
            "They need the same shape, or one more axis at the end for the classes. Reshape them with output=."
        )
    if weights is None:
        return mean_loss((loss or usual)(outputs, labels), None)
    if loss is None:
        return mean_loss(usual(outputs, labels, reduction="none"), weights)
    if not has_reduction(loss):
        return mean_loss(loss(outputs, labels), weights)
    unreduced = copy.copy(loss)
    unreduced.reduction = "none"
    each = unreduced(outputs, labels)
    return mean_loss(each, weights) * (each.numel() if loss.reduction == "sum" else 1)


def mean_loss(losses: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    if weights is None:
        return losses.mean() if losses.dim() else losses
    if not losses.dim() or len(losses) != len(weights):
        raise ValueError("The rows are weighted, but the loss gives one number for all. Return a loss for each row.")
    return (losses.reshape(len(weights), -1).mean(dim=1) * weights).mean()


def has_reduction(loss: Any) -> bool:
    """Whether it is one of torch's own loss modules, which takes one output and can give a loss for each row."""
    return isinstance(loss, nn.Module) and isinstance(getattr(loss, "reduction", None), str)
