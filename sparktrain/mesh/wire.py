"""A message as bytes: JSON and then its arrays. Reading one builds only ``@storable`` classes, and runs no code."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from sparktrain.serialization import deserialize, serialize

_ALIGNMENT = 64


def encode(value: Any) -> np.ndarray:
    tensors: dict[str, np.ndarray] = {}
    plain, layout, size = serialize(value, tensors), {}, 0
    for name, tensor in tensors.items():
        layout[name] = tensor.dtype.str, tensor.shape, size
        size += _padded(tensor.nbytes)
    text = json.dumps([plain, layout]).encode()
    data = np.empty(_padded(8 + len(text)) + size, np.uint8)
    data[: len(data) - size] = np.frombuffer((len(text).to_bytes(8, "little") + text).ljust(len(data) - size), np.uint8)
    body = data[len(data) - size :]
    for name, view in _views(body, layout).items():
        view[...], start = tensors[name], layout[name][2]
        body[start + view.nbytes : start + _padded(view.nbytes)] = 0  # Stale memory must not leave the process.
    return data


def decode(data: np.ndarray) -> Any:
    """The arrays are views of ``data``."""
    end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    plain, layout = json.loads(data[8:end].tobytes())
    return deserialize(plain, _views(data[_padded(end) :], layout))


def _views(body: np.ndarray, layout: dict[str, Any]) -> dict[str, np.ndarray]:
    return {
        name: np.frombuffer(body, dtype, math.prod(shape), start).reshape(shape)
        for name, (dtype, shape, start) in layout.items()
    }


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
