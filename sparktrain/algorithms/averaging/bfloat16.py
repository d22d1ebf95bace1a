"""Changes to an array as bfloat16, which is the upper half of a float32.

They are cut towards zero and not rounded, so the receiver's value stays between the old one and the true one. A second
moment can thus never turn negative.
"""

from __future__ import annotations

import numpy as np


def to_bfloat16(change: np.ndarray) -> np.ndarray:
    return (change.view(np.uint32) >> 16).astype(np.uint16)


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
