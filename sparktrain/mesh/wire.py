"""A message as bytes: JSON and then its arrays. Reading one builds only ``@storable`` classes, and runs no code."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from sparktrain.plain import from_plain, to_plain

_ALIGNMENT = 64


def encode(value: Any) -> np.ndarray:
    tensors: dict[str, np.ndarray] = {}
    plain, layout, size = to_plain(value, tensors), {}, 0
    for name, tensor in tensors.items():
        layout[name] = tensor.dtype.str, tensor.shape, size
        size += _padded(tensor.nbytes)
    text = json.dumps([plain, layout]).encode()
    header = len(text).to_bytes(8, "little") + text
    padding = np.zeros(_ALIGNMENT, np.uint8)
    parts = [np.frombuffer(header, np.uint8), *(tensor.reshape(-1).view(np.uint8) for tensor in tensors.values())]
    return np.concatenate([each for part in parts for each in (part, padding[: -len(part) % _ALIGNMENT])])


def decode(data: np.ndarray) -> Any:
    """The arrays are views of ``data``."""
    end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    plain, layout = json.loads(data[8:end].tobytes())
    tensors = {
        name: np.frombuffer(data, dtype, math.prod(shape), _padded(end) + start).reshape(shape)
        for name, (dtype, shape, start) in layout.items()
    }
    return from_plain(plain, tensors)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
