"""The passes that ingest makes over every value."""

from __future__ import annotations

import numpy as np

from sparktrain.kernels.hashes import scrambled
from sparktrain.kernels.kernel import DoubleRows, Doubles, FloatRows, Hashes, Ints, Longs, Out, WordRows, Words, kernel


@kernel
def column_moments(matrix: FloatRows, moments: Out[DoubleRows]) -> bool:
    """``moments`` has a row for each field of ``Moments``, and starts as that of no values."""
    count, mean, spread, low, high, nonzero = moments[0], moments[1], moments[2], moments[3], moments[4], moments[5]
    if len(mean) == 1 or not len(matrix):  # NumPy adds up a lone column in another order.
        return False
    for row in range(len(matrix)):
        for i in range(len(mean)):
            value = np.float64(matrix[row, i])
            mean[i] += value
            nonzero[i] += 1.0 if value != 0 else 0.0
            low[i], high[i] = value if value < low[i] else low[i], value if value > high[i] else high[i]
    for i in range(len(mean)):
        if not np.isfinite(mean[i]):
            return False
        count[i], mean[i] = len(matrix), mean[i] / len(matrix)
    for row in range(len(matrix)):
        for i in range(len(mean)):
            spread[i] += (matrix[row, i] - mean[i]) * (matrix[row, i] - mean[i])
    return True


@kernel
def group_moments(groups: Longs, values: Doubles, moments: Out[DoubleRows]) -> bool:
    count, mean, spread, low, high, nonzero = moments[0], moments[1], moments[2], moments[3], moments[4], moments[5]
    for i in range(len(values)):
        own, value = np.uint64(groups[i]), values[i]
        count[own] += 1
        mean[own] += value
        nonzero[own] += value != 0
        low[own], high[own] = min(low[own], value), max(high[own], value)
    for group in range(len(mean)):
        mean[group] = low[group] if low[group] == high[group] else mean[group] / max(count[group], 1)
    for i in range(len(values)):
        own = np.uint64(groups[i])
        spread[own] += (values[i] - mean[own]) * (values[i] - mean[own])
    return True


@kernel
def hash_rows(bits: WordRows, factors: Hashes, hashes: Out[Hashes]) -> bool:
    for row in range(len(bits)):
        total = np.uint64(0)
        for i in range(len(factors)):
            total += np.uint64(bits[row, i]) * factors[i]
        hashes[row] = total
    return True


@kernel
def hash_sparse_rows(bits: Words, columns: Ints, offsets: Ints, first_place: int, hashes: Out[Hashes]) -> bool:
    for row in range(len(hashes)):
        total, own, places = np.uint64(0), bits[offsets[row] : offsets[row + 1]], columns[offsets[row] :]
        for i in range(len(own)):
            total += np.uint64(own[i]) * (scrambled(np.uint64(places[i] + first_place), 1) | np.uint64(1))
        hashes[row] = total
    return True
