"""A minibatch in parts that run one after another, so that only one part's activations are held at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from sparktrain.data.dataset import MultiDataSet, Rows, from_arrays, to_arrays
from sparktrain.torch.padding import lengths_of


def split(rows: Rows, most: int | None) -> Iterator[Rows]:
    """Cut the rows into parts of at most that many. Rows of like length go together, and lose the padding they can."""
    if most is None or len(rows) <= most:
        yield rows
        return
    masks = list(rows.features_masks.values()) if isinstance(rows, MultiDataSet) else []
    order = np.argsort(-lengths_of(masks[0]), kind="stable") if masks else None
    for start in range(0, len(rows), most):
        yield rows[start : start + most] if order is None else _trimmed(rows[order[start : start + most]])


def _trimmed(rows: Rows) -> Rows:
    """Arrays of one width may be aligned, as tokens and their labels are, and so are cut alike or not at all."""
    arrays, needed = to_arrays(rows), dict[int, int]()
    for (attribute, name), array in arrays.items():
        if array.ndim > 1 and not attribute.endswith("_masks"):
            mask, width = arrays.get((f"{attribute}_masks", name)), array.shape[1]
            own = int(lengths_of(mask).max()) if mask is not None and mask.ndim > 1 else width
            needed[width] = max(needed.get(width, 0), own)
    return from_arrays({key: own[:, : needed[own.shape[1]]] if own.ndim > 1 else own for key, own in arrays.items()})
