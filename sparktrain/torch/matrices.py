"""Which of a module's parameters are hidden matrices: those that Muon orthogonalizes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from sparktrain.torch.modules import trained_parameters

_TABLES = (nn.Embedding, nn.EmbeddingBag)
_NO_MATRIX = re.compile("bias|emb|token|pos")  # In a parameter's own name.
_SAME_WEIGHTS = re.compile(r"(T|Transpose|Permute|ToCopy|View|Expand|ReshapeAlias|UnsafeView)Backward")


def hidden(module: nn.Module, outputs: Iterable[torch.Tensor]) -> list[str]:
    """The names of its matrices and kernels, without embeddings, norms and whatever gives one of the outputs."""
    others = {
        id(parameter)
        for layer in module.modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if isinstance(layer, _TABLES) or "Norm" in type(layer).__name__ or _NO_MATRIX.search(name)
    }
    others |= _last_layers(outputs)
    return [name for name, each in trained_parameters(module).items() if each.dim() > 1 and id(each) not in others]


def _last_layers(outputs: Iterable[torch.Tensor]) -> set[int]:
    """The ids of the first matrices that are met on the ways back from the outputs."""
    found: set[int] = set()
    seen: set[Any] = set()
    pending: list[Any] = [each.grad_fn for each in outputs]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            inputs = [each for each, _ in step.next_functions]
            used = {id(matrix) for each in inputs if (matrix := _matrix_behind(each)) is not None}
            found |= used
            pending += [] if used else inputs
    return found


def _matrix_behind(step: Any) -> torch.Tensor | None:
    while step is not None and _SAME_WEIGHTS.match(type(step).__name__):
        step = step.next_functions[0][0]
    leaf = getattr(step, "variable", None)
    return leaf if leaf is not None and leaf.dim() > 1 else None
