"""The keys that sparse rows touch: ranking them, finding their rows in a table, and FTRL on those rows."""

from __future__ import annotations

import numpy as np

from sparktrain.kernels.kernel import AHEAD, Codes, DoubleCube, DoubleRows, Ints, LongRows, Longs, Out, kernel, prefetch

DIGIT_BITS = 11
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@kernel
def rank(keys: Ints, work: Out[LongRows], counts: Out[Longs], distinct: Out[Ints], places: Out[Ints]) -> bool:
    """A radix sort of the keys, each packed with its place. ``counts[0]`` ends as the number of distinct ones."""
    packed, other, bits, mask = work[0], work[1], 0, len(counts) - 1
    for i in range(len(keys)):
        packed[i] = np.int64(keys[i]) << 32 | i
        bits |= keys[i]
    if bits < 0:
        return False
    shift = 32
    while bits:
        for digit in range(len(counts)):
            counts[digit] = 0
        for i in range(len(keys)):
            counts[np.uint64(packed[i] >> shift & mask)] += 1
        before = 0
        for digit in range(len(counts)):
            counts[digit], before = before, before + counts[digit]
        for i in range(len(keys)):
            own = np.uint64(packed[i] >> shift & mask)
            other[np.uint64(counts[own])] = packed[i]
            counts[own] += 1
        packed, other, shift, bits = other, packed, shift + DIGIT_BITS, bits >> DIGIT_BITS
    found, last = -1, -1
    for i in range(len(keys)):
        key = packed[i] >> 32
        found += key != last
        distinct[np.uint64(found)] = last = key
        places[np.uint64(packed[i] & 0xFFFFFFFF)] = found
    counts[0] = found + 1
    return True


@kernel
def divide(owners: Codes, counts: Out[Longs], order: Out[Longs]) -> bool:
    """A stable sort by counting. ``counts`` starts as zeros, and ends as where each owner's places end."""
    for owner in owners:
        counts[owner] += 1
    before = 0
    for owner in range(len(counts)):
        counts[owner], before = before, before + counts[owner]
    for i in range(len(owners)):
        order[counts[owners[i]]] = i
        counts[owners[i]] += 1
    return True


@kernel
def find(cells: Ints, held: Longs, bits: int, keys: Longs, found: Out[Longs]) -> bool:
    for i in range(len(keys)):
        found[i] = np.uint64(keys[i]) * HASH_MULTIPLIER >> np.uint64(64 - bits)
    for i in range(len(keys)):
        prefetch(cells, found[min(i + 2 * AHEAD, len(keys) - 1)])
        prefetch(held, cells[found[min(i + AHEAD, len(keys) - 1)]])
        place = found[i]
        while cells[place] >= 0 and held[cells[place]] != keys[i]:
            place = (place + 1) & (len(cells) - 1)
        found[i] = cells[place]
    return True


@kernel
def enter(cells: Out[Ints], held: Longs, bits: int, first: int) -> bool:
    """Give a cell to each of the keys from ``first`` on."""
    shift = np.uint64(64 - bits)
    for number in range(first, len(held)):
        prefetch(cells, np.int64(np.uint64(held[min(number + AHEAD, len(held) - 1)]) * HASH_MULTIPLIER >> shift))
        place = np.int64(np.uint64(held[number]) * HASH_MULTIPLIER >> shift)
        while cells[place] >= 0:
            place = (place + 1) & (len(cells) - 1)
        cells[place] = number
    return True


@kernel
def copy_rows(table: Out[DoubleRows], numbers: Longs, rows: Out[DoubleRows], is_write: bool) -> bool:
    if rows.shape != (len(numbers), table.shape[1]):
        return False
    for i in range(len(numbers)):
        prefetch(table, numbers[min(i + AHEAD, len(numbers) - 1)])
        for column in range(table.shape[1]):
            if is_write:
                table[numbers[i], column] = rows[i, column]
            else:
                rows[i, column] = table[numbers[i], column]
    return True


@kernel
def ftrl_weights(
    state: DoubleCube,
    keys: Longs,
    intercept: int,
    inverse_alpha: float,
    least_divisor: float,
    l1: float,
    l2: float,
    weights: Out[DoubleRows],
) -> bool:
    for row in range(len(keys)):
        threshold, added = (0.0, least_divisor) if keys[row] == intercept else (l1, least_divisor + l2)
        for i in range(state.shape[2]):
            z, n = state[row, 0, i], state[row, 1, i]
            weights[row, i] = (min(max(z, -threshold), threshold) - z) / (np.sqrt(n) * inverse_alpha + added)
    return True


@kernel
def ftrl_advance(state: Out[DoubleCube], weights: DoubleRows, gradient: DoubleRows, alpha: float) -> bool:
    for row in range(len(state)):
        for i in range(state.shape[2]):
            g, before = gradient[row, i], state[row, 1, i]
            state[row, 1, i] = n = before + g * g
            state[row, 0, i] += g - (np.sqrt(n) - np.sqrt(before)) * (weights[row, i] / alpha)
    return True
