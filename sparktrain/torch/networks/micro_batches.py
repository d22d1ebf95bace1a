"""A minibatch in parts that run one after another, so that only one part's activations are held at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from sparktrain.data.dataset import Rows, from_arrays, to_arrays
from sparktrain.torch.networks.padding import lengths_of


def split(rows: Rows, most: int | None, call_cost: float = math.inf) -> Iterator[Rows]:
    """Cut the rows into parts of at most that many. Rows of like length go together, and lose the padding they can.

    A further cut is made wherever it saves more than ``call_cost`` places of padding.
    """
    most, masks = most or len(rows), list(getattr(rows, "features_masks", {}).values())
    if not masks or (len(rows) <= most and call_cost == math.inf):
        yield from [rows] if len(rows) <= most else (rows[start : start + most] for start in range(0, len(rows), most))
        return
    order = np.argsort(-(lengths := lengths_of(masks[0])), kind="stable")
    parts = [own for at in range(0, len(rows), most) for own in _cut(order[at : at + most], lengths, call_cost)]
    yield from [rows] if len(parts) == 1 else (_trimmed(rows[part]) for part in parts)


def _cut(order: np.ndarray, lengths: np.ndarray, call_cost: float) -> list[np.ndarray]:
    saved = (lengths[order[0]] - lengths[order]) * np.arange(len(order), 0, -1)
    if saved[best := saved.argmax()] <= call_cost:
        return [order]
    return _cut(order[:best], lengths, call_cost) + _cut(order[best:], lengths, call_cost)


def _trimmed(rows: Rows) -> Rows:
    """Arrays of one width may be aligned, as tokens and their labels are, and so are cut alike or not at all."""
    arrays, needed = to_arrays(rows), dict[int, int]()
    for (attribute, name), array in arrays.items():
        if array.ndim > 1 and not attribute.endswith("_masks"):
            mask, width = arrays.get((f"{attribute}_masks", name)), array.shape[1]
            own = int(lengths_of(mask).max()) if mask is not None and mask.ndim > 1 else width
            needed[width] = max(needed.get(width, 0), own)
    return from_arrays({key: own[:, : needed[own.shape[1]]] if own.ndim > 1 else own for key, own in arrays.items()})
