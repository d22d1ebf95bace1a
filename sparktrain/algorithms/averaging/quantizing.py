"""Float32 vectors in 8 or 16 bits a value. Each block of 256 values has a scale of its own."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

_BLOCK, _PIECE = 256, 2**16  # A piece stays in the CPU's cache through all its passes.
_LOW_BITS = 20  # Of a float32, below its exponent and three bits of its fraction.
Quantized = tuple[np.ndarray, np.ndarray]  # The codes, and each block's scale.


def _pieces(values: np.ndarray) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Where each piece lies among the values and among the blocks, and the piece with a row for each block."""
    for start in range(0, len(values), _PIECE):
        piece = values[start : start + _PIECE]
        blocks = (np.pad(piece, (0, -len(piece) % _BLOCK)) if len(piece) % _BLOCK else piece).reshape(-1, _BLOCK)
        yield slice(start, start + len(piece)), slice(start // _BLOCK, start // _BLOCK + len(blocks)), blocks


@np.errstate(all="ignore")
def linear(values: np.ndarray, dtype: type[np.signedinteger]) -> Quantized:
    """Each is rounded to a multiple of its block's scale. A value that is not finite makes its whole block so."""
    codes, scales = np.empty(len(values), dtype), np.empty(-(-len(values) // _BLOCK), np.float32)
    for where, own, blocks in _pieces(values):
        scales[own] = np.maximum(np.abs(blocks).max(axis=1) / np.iinfo(dtype).max, 1e-36)
        codes[where] = np.rint(blocks / scales[own, None]).ravel()[: where.stop - where.start]
    return codes, scales


def logarithmic(values: np.ndarray, random: np.random.Generator) -> Quantized:
    """For values that are not negative: eight steps to a power of two, down to 2⁻³² of the block's largest.

    They are rounded up or down by chance, without bias. To the nearest, a slowly moving average would never move.
    """
    codes, floors = np.empty(len(values), np.uint8), np.empty(-(-len(values) // _BLOCK), np.uint16)
    noise = random.integers(2**_LOW_BITS, size=(_PIECE // _BLOCK, _BLOCK), dtype=np.uint32)
    for where, own, blocks in _pieces(values):
        steps = (blocks.view(np.uint32) + noise[: len(blocks)]) >> _LOW_BITS
        floors[own] = floor = np.maximum(steps.max(axis=1), 255) - 255
        codes[where] = (np.maximum(steps, floor[:, None]) - floor[:, None]).ravel()[: where.stop - where.start]
    return codes, floors


@np.errstate(all="ignore")
def add_to(total: np.ndarray, codes: np.ndarray, scales: np.ndarray, share: float) -> None:
    """Add that share of the values that either kind of codes stands for."""
    for where, own, blocks in _pieces(codes):
        if codes.dtype == np.uint8:
            values = ((blocks + scales[own, None].astype(np.uint32)) << _LOW_BITS).view(np.float32) * np.float32(share)
        else:
            values = blocks * (scales[own, None] * np.float32(share))
        total[where] += values.ravel()[: where.stop - where.start]
