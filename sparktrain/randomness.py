"""All randomness, derived from a key of fixed length. The attempt, the clock and the host never enter it."""

from __future__ import annotations

import zlib

import numpy as np

from sparktrain.kernels import hashes as kernels

MAX_SEED = 2**64 - 1


def generator(seed: int, purpose: str, *, epoch: int = 0, round: int = 0, worker: int = 0) -> np.random.Generator:
    # Six 32-bit words, always: NumPy gives keys that differ only in trailing zeros the same stream.
    key = [seed & 0xFFFFFFFF, seed >> 32, zlib.crc32(purpose.encode()), epoch, round, worker]
    return np.random.default_rng(key)


def scramble(counters: np.ndarray, salt: int) -> np.ndarray:
    """A random-looking uint64 for each counter (SplitMix64), so that a draw does not depend on how rows are batched."""
    x, hashes = counters.astype(np.uint64, copy=False), np.empty(counters.shape, np.uint64)
    return hashes if kernels.scramble(x.ravel(), salt, hashes.reshape(-1)) else kernels.scrambled(x, salt)
