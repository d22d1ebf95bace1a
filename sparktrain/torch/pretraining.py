"""Whether a module's weights have been trained before, as their own values show."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from torch import nn

from sparktrain.torch import tables

_LEAST_SIDE, _THINNEST, _MOST_SIDE, _ITERATIONS = 16, 12, 384, 12
_ABOVE_NOISE, _LEAST_SHARE = 1.15, 1 / 4


class Pretraining(NamedTuple):
    size: int  # The weights in the matrices of the pretrained parts, frozen or not.
    is_frozen: bool  # None of those matrices is trained, as with adapters or a new head alone.
    new_parts: list[str]  # Patterns of the names in the module's other children.


def of(module: nn.Module, values: Mapping[str, np.ndarray]) -> Pretraining:
    """Judge each of the module's children by its matrices. ``values`` replace the parameters of those names.

    Embeddings play no part, and nor do thin matrices, such as heads and adapters.
    """
    embeddings, by_child = {name for name, _ in tables.layers_of(module)}, defaultdict[str, list[_Matrix]](list)
    for name, parameter in module.named_parameters():
        if parameter.dim() > 1:
            matrices = by_child[name.partition(".")[0]]
            sides = sorted((len(parameter), parameter.numel() // max(len(parameter), 1)))
            is_thin = sides[0] < _LEAST_SIDE or sides[1] >= _THINNEST * sides[0]
            if not (name in embeddings or is_thin or is_adapter(name)):
                matrix = values[name] if name in values else parameter.detach().numpy()
                matrices.append(_Matrix(matrix.size, _peak_over_noise(matrix) > _ABOVE_NOISE, parameter.requires_grad))
    old = [matrix for matrices in by_child.values() if _are_pretrained(matrices) for matrix in matrices]
    looked_up = {name.partition(".")[0] for name in embeddings}
    new = [child for child in by_child if not _are_pretrained(by_child[child]) and child not in looked_up]
    trained = [name for name, own in module.named_parameters() if own.requires_grad]
    return Pretraining(
        size=sum(matrix.size for matrix in old),
        is_frozen=not _are_pretrained([matrix for matrix in old if matrix.is_trained]),
        new_parts=[f"{child}.*" for child in new if any(name.startswith(f"{child}.") for name in trained)],
    )


def is_adapter(name: str) -> bool:
    """Whether it names a part of LoRA's, which at a high rank is not thin."""
    return "lora_" in name


class _Matrix(NamedTuple):
    size: int
    has_structure: bool
    is_trained: bool


def _are_pretrained(matrices: Iterable[_Matrix]) -> bool:
    return sum(matrix.size * (matrix.has_structure - _LEAST_SHARE) for matrix in matrices) > 0


def _peak_over_noise(weights: np.ndarray) -> float:
    """The largest singular value of the matrix's corner, over what independent values of that spread would give.

    That is at most about 1.07 for any usual initialization, and about 1.5 for a pretrained layer.
    """
    corner = weights.reshape(len(weights), -1)[:_MOST_SIDE, :_MOST_SIDE].astype(np.float64)
    corner -= corner.mean()
    if not (spread := corner.std()) > 0:
        return 0.0
    corner /= spread * sum(map(math.sqrt, corner.shape))
    vector, square = np.random.default_rng(0).standard_normal(corner.shape[1]), 0.0
    for _ in range(_ITERATIONS):
        vector = corner.T @ (corner @ (vector / np.linalg.norm(vector)))
        square = float(np.linalg.norm(vector))
    return math.sqrt(square)
