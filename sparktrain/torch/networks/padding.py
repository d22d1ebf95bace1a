"""Rows of unequal length, given to a module so that no row's outputs depend on the others' lengths."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional as F

from sparktrain.data.dataset import MultiDataSet
from sparktrain.torch.calling import ByHead
from sparktrain.torch.devices import to_tensor

USE_THE_MASK = "Have the module ignore padding by its mask, or give all rows one length before the fit."


def with_pad_tokens(rows: MultiDataSet, tokens: Mapping[str, int], device: torch.device) -> MultiDataSet:
    """The rows with those values in place of the zeros that pad them, by input."""
    filled = {
        name: torch.where(to_tensor(mask, device), to_tensor(rows.features[name], device), tokens[name])
        for name, mask in rows.features_masks.items()
        if name in tokens
    }
    return replace(rows, features=rows.features | filled) if filled else rows


def lengths_of(mask: np.ndarray) -> np.ndarray:
    """Each row's places up to its last value. An empty row keeps one."""
    return (mask * np.arange(1, mask.shape[1] + 1)).max(axis=1, initial=1)


def by_length(rows: MultiDataSet) -> list[tuple[np.ndarray, MultiDataSet]]:
    """Groups of rows of one length: their places, and their inputs without padding."""
    masks = rows.features_masks
    lengths = [lengths_of(mask) for mask in masks.values()]
    distinct, groups = np.unique(np.stack(lengths, axis=1), axis=0, return_inverse=True)
    found = []
    for group, own in enumerate(distinct):
        places, length = np.flatnonzero(groups.ravel() == group), dict(zip(masks, own, strict=True))
        features = {
            name: values[places, : length[name]] if name in length else values[places]
            for name, values in rows.features.items()
        }
        cut = {name: mask[places, : length[name]] for name, mask in masks.items()}
        found.append((places, MultiDataSet(features, features_masks=cut)))
    return found


def outputs_by_length(
    run: Callable[[MultiDataSet], ByHead], groups: Sequence[tuple[np.ndarray, MultiDataSet]]
) -> ByHead:
    """Run each group alone. The outputs come in the rows' order, padded with zeros where their shapes differ."""
    outputs, order = [run(rows) for _, rows in groups], np.argsort(np.concatenate([places for places, _ in groups]))

    def joined(parts: list[torch.Tensor]) -> torch.Tensor:
        shape = np.max([part.shape for part in parts], axis=0)
        lacks = ([0, *(shape - part.shape)[1:].tolist()] for part in parts)
        padded = [
            F.pad(part, [side for size in lack[::-1] for side in (0, size)])
            for part, lack in zip(parts, lacks, strict=True)
        ]
        return torch.cat(padded)[to_tensor(order, parts[0].device)]

    return {head: joined([group[head] for group in outputs]) for head in outputs[0]}
