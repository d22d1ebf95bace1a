"""How a module's outputs meet the labels: in the loss, and when they are read as predictions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.loss import _Loss

from sparktrain.errors import DataError
from sparktrain.torch.wrappers import uncompiled

Loss = Callable[..., Tensor] | None  # ``None`` is the task's default.
IGNORED = -100  # The class that torch's cross-entropy skips.
_REGRESSION = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_AS_MODULES: dict[Loss, type[nn.Module]] = {
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.poisson_nll_loss: nn.PoissonNLLLoss,
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


def checked(loss: Loss) -> Loss:
    """Check the loss, and turn one of torch's loss functions into its module, whose settings can be read."""
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}. Pass an instance of it: {loss.__name__}().")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the outputs and the labels, but it is {loss!r:.80}.")
    loss = uncompiled(loss)
    function, keywords = (loss.func, loss.keywords) if isinstance(loss, partial) and not loss.args else (loss, {})
    return next((kind(**keywords) for known, kind in _AS_MODULES.items() if known is function), loss)


def require_no_parameters(losses: Iterable[Loss], module: nn.Module) -> None:
    """Refuse a loss that has trainable parameters other than the module's, since nothing would train them."""
    trained = set(map(id, module.parameters()))
    held = (parameter for loss in losses if isinstance(loss, nn.Module) for parameter in loss.parameters())
    if any(parameter.requires_grad and id(parameter) not in trained for parameter in held):
        raise ValueError("The loss has parameters, which would not be trained. Move them into the module.")


def task_of(loss: Loss) -> str:
    return "regression" if isinstance(loss, (*_REGRESSION, nn.PoissonNLLLoss)) else "classification"


def suits_any_scale(loss: Loss) -> bool:
    return loss is None or isinstance(loss, _REGRESSION)


def has_reduction(loss: object) -> TypeGuard[_Loss]:
    """Whether it is like torch's own loss modules, which take one output and can give a loss for each row."""
    return isinstance(loss, nn.Module) and isinstance(getattr(loss, "reduction", None), str)


def as_scores(outputs: Tensor, reading: Sequence[str]) -> Tensor:
    """Undo each step of the reading, which gives logits with the classes on the last axis, or predicted values."""
    outputs = outputs.movedim(1, -1).float() if "classes_first" in reading else outputs.float()
    if "sigmoid" in reading:
        return torch.logit(outputs, eps=1e-7)
    if "softmax" in reading:
        return outputs.clamp(min=1e-30).log()
    return outputs.exp() if "log_rates" in reading else outputs


def head_loss(
    loss: Loss, task: str, outputs: Tensor, labels: Tensor, mask: Tensor | None, weights: Tensor | None
) -> Tensor:
    """The mean loss over the rows, or over the places that ``mask`` keeps. Any classes are on the last axis."""
    outputs = outputs.float()
    if mask is not None:
        mask = mask.bool()
        if outputs.shape[: mask.dim()] != mask.shape:
            raise _mismatch(outputs, labels)
        weights = None if weights is None else weights.view(-1, *[1] * (mask.dim() - 1)).expand_as(mask)[mask]
        outputs, labels = outputs[mask], labels[mask]
        if not len(labels):
            return outputs.sum()
    default: Callable[..., Tensor]
    if outputs.numel() == labels.numel():  # Equal shapes, so that the loss never broadcasts by accident.
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
            raise ValueError(
                f"{type(loss).__name__} needs an output for each class, and each label as a class and not a one-hot "
                "vector. For a single logit, or for independent flags, use BCEWithLogitsLoss."
            )
        labels = labels.reshape(outputs.shape).float()
        labels = labels * 2 - 1 if isinstance(loss, nn.SoftMarginLoss) else labels
        default = F.mse_loss if task == "regression" else F.binary_cross_entropy_with_logits
    elif task == "classification" and outputs.shape[:-1] == labels.shape:
        outputs, labels, default = outputs.movedim(-1, 1), labels.long(), F.cross_entropy
    elif loss is None or has_reduction(loss):
        raise _mismatch(outputs, labels)
    if weights is None:
        return mean_loss((default if loss is None else loss)(outputs, labels), None)
    if loss is None:
        mean = mean_loss(default(outputs, labels, reduction="none"), weights)
        return mean * (labels.numel() / divisor(None, task, labels, None).clamp(min=1))
    if not has_reduction(loss):
        return mean_loss(loss(outputs, labels), weights)
    unreduced = copy.copy(loss)
    unreduced.reduction = "none"
    by_row = unreduced(outputs, labels)
    # The module's own reduction may add up, or divide by its class weights. Weights of 1 must not change that.
    scale = (loss(outputs, labels).mean() / by_row.mean()).detach().nan_to_num(1.0)
    return mean_loss(by_row, weights) * scale


def divisor(loss: Loss, task: str, labels: Tensor, mask: Tensor | None) -> Tensor:
    """What a mean loss over those labels divides by, up to a factor that all rows share."""
    counted = torch.ones_like(labels, dtype=torch.float32)
    takes_classes = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or (loss is None and task == "classification")
    if takes_classes:
        counted *= labels != getattr(loss, "ignore_index", IGNORED)
        if (of_classes := getattr(loss, "weight", None)) is not None:
            counted *= of_classes[labels.long().clamp(0, len(of_classes) - 1)]
    return (counted if mask is None else counted.reshape(*mask.shape, -1) * mask[..., None]).sum()


def share_of(mean: Tensor, own: Tensor, whole: Tensor) -> Tensor:
    """What the mean over ``own`` things adds to that over ``whole``. A mean over nothing is NaN, and adds nothing."""
    return torch.where(own > 0, mean * (own / whole).nan_to_num(), 0)


def mean_loss(losses: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return losses.mean() if losses.dim() else losses
    if not losses.dim() or len(losses) != len(weights):
        raise DataError("The rows are weighted, but the loss gives one number for all. Return a loss for each row.")
    return (losses.reshape(len(weights), -1).mean(dim=1) * weights).mean()


def _mismatch(outputs: Tensor, labels: Tensor) -> ValueError:
    return ValueError(
        f"The outputs have the shape {tuple(outputs.shape)}, but the labels {tuple(labels.shape)}. "
        "They need the same shape, or one more axis for the classes. Reshape them with output=."
    )
