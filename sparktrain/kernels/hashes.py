"""Hashing values, and counting or finding rows by their hashes."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparktrain.kernels.kernel import AHEAD, Bytes, Hashes, HashRows, Ints, Longs, Out, inlined, kernel, prefetch

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SIGN, _INFINITY = np.uint64(2**63), np.uint64(0x7FF0000000000000)


@inlined
def scrambled(counter: Any, salt: int) -> Any:
    """SplitMix64 of one uint64 in a kernel, or of an array of them in NumPy."""
    x = counter * _GOLDEN + np.uint64(salt)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def scramble(counters: Hashes, salt: int, hashes: Out[Hashes]) -> bool:
    for i in range(len(counters)):
        hashes[i] = scrambled(counters[i], salt)
    return True


@kernel
def hash_numbers(bits: Hashes, hashes: Out[Hashes]) -> bool:
    """``bits`` are those of float64 values."""
    for i in range(len(bits)):
        size = bits[i] & ~_SIGN
        hashes[i] = scrambled(_INFINITY if size > _INFINITY else bits[i] if size else size, 0)
    return True


@kernel
def hash_strings(offsets: Longs, data: Bytes, hashes: Out[Hashes]) -> bool:
    for i in range(len(hashes)):
        start, end = offsets[i], offsets[i + 1]
        if not 0 <= start <= end <= len(data):
            return False
        total = scrambled(np.uint64(end - start), 0)
        for first in range(start, end, 8):
            word = np.uint64(0)
            for at in range(first, min(first + 8, end)):
                word = word >> np.uint64(8) | np.uint64(data[np.uint64(at)]) << np.uint64(56)
            total = scrambled(total ^ word, 1)
        hashes[i] = total
    return True


@kernel
def tally(keys: Hashes, rows: Hashes, low: Hashes, high: Hashes, cells: Out[Ints], found: Out[HashRows]) -> bool:
    """Give each distinct key a row of ``found``: the key, its rows, and its lowest and highest value.

    ``cells`` is a hash table of zeros, whose length is a power of two. Its first ends as the number of those rows.
    """
    count, mask = 0, np.uint64(len(cells) - 1)
    for i in range(len(keys)):
        place = (keys[i] ^ keys[i] >> np.uint64(32)) * _GOLDEN >> np.uint64(32) & mask
        while cells[place] and found[np.uint64(cells[place] - 1), 0] != keys[i]:
            place = (place + np.uint64(1)) & mask
        if not cells[place]:
            found[count, 0], found[count, 1], found[count, 2], found[count, 3] = keys[i], 0, low[i], high[i]
            cells[place] = count = count + 1
        own = np.uint64(cells[place] - 1)
        found[own, 1] += rows[i]
        found[own, 2], found[own, 3] = min(found[own, 2], low[i]), max(found[own, 3], high[i])
    cells[0] = count
    return True


@kernel
def search_hashes(rising: Hashes, starts: Ints, shift: int, hashes: Hashes, places: Out[Ints]) -> bool:
    """``rising.searchsorted(hashes)``. ``starts`` has that for each value of the bits above ``shift``."""
    for i in range(len(hashes)):
        places[i] = starts[hashes[i] >> np.uint64(shift)]
    for i in range(len(hashes)):
        prefetch(rising, places[min(i + AHEAD, len(hashes) - 1)])
        while places[i] < len(rising) and rising[np.uint64(places[i])] < hashes[i]:
            places[i] += 1
    return True
