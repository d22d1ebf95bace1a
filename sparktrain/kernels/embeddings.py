"""The passes of ``models/tabular`` from a batch to its embeddings, and back."""

from __future__ import annotations

import numpy as np

from sparktrain.kernels.kernel import (
    AHEAD,
    Float,
    FloatCube,
    FloatRows,
    Floats,
    LongRows,
    Longs,
    Out,
    add_row,
    kernel,
    prefetch,
)


@kernel
def add_rows(sums: Out[FloatRows], targets: Longs, table: FloatRows, sources: Longs, weights: Floats) -> bool:
    for entry in range(len(weights)):
        prefetch(table, sources[min(entry + AHEAD, len(weights) - 1)])
        add_row(sums, targets[entry], table, sources[entry], weights[entry])
    return True


@kernel
def between_knots(
    numbers: FloatRows, knots: Floats, gaps: Floats, length: int, keys: Out[LongRows], weights: Out[FloatRows]
) -> bool:
    """Each number has ``length`` knots. A row's searches advance side by side, so that none has to wait."""
    count = numbers.shape[1]
    if count * length != len(knots):
        return False
    for row in range(len(numbers)):
        below, within, left = keys[row], weights[row], length
        for i in range(count):
            if numbers[row, i] != numbers[row, i]:
                return False
            below[i] = first = np.uint64(i * length)
            within[i] = min(max(numbers[row, i], knots[first]), knots[first + np.uint64(length - 1)])
        while left > 1:
            half = left // 2
            for i in range(count):
                below[i] += half & -np.int64(knots[np.uint64(below[i] + half)] <= within[i])
            left -= half
        for i in range(count):
            past = (within[i] - knots[np.uint64(below[i])]) / gaps[np.uint64(below[i])]
            below[count + i], within[i], within[count + i] = below[i] + (past > 0), np.float32(1) - past, past
    return True


@kernel
def vectors_at_knots(parameters: FloatCube, shape: FloatCube, vectors: Out[FloatCube]) -> bool:
    """``shape`` is a ``Basis``'s, and ``vectors`` starts as zeros."""
    if parameters.shape[2] == 1:  # NumPy adds up a lone column in another order.
        return False
    for number in range(len(parameters)):
        own, found = parameters[number], vectors[number]
        line, heights, means = shape[0, number], shape[1, number], shape[2, number]
        for knot in range(len(own)):
            add_row(found, 0, own, knot, -means[knot])
        for knot in range(1, len(own)):
            add_row(found, knot, found, knot - 1, np.float32(1))
            add_row(found, knot, own, knot, heights[knot])
        for knot in range(len(own)):
            add_row(found, knot, own, 0, line[knot])
    return True


@kernel
def back_through_knots(of_vectors: Out[FloatCube], shape: FloatCube, gradient: Out[FloatCube]) -> bool:
    """``gradient`` starts as zeros."""
    if gradient.shape[2] == 1:
        return False
    for number in range(len(gradient)):
        given, own = of_vectors[number], gradient[number]
        line, heights, means = shape[0, number], shape[1, number], shape[2, number]
        for knot in range(len(own)):
            add_row(own, 0, given, knot, line[knot])
        for knot in range(len(own) - 1, 0, -1):
            add_row(given, knot - 1, given, knot, np.float32(1))
        for knot in range(len(own)):
            add_row(own, knot, given, knot, heights[knot])
            add_row(own, knot, given, 0, -means[knot])
    return True


@kernel
def multiply_pairs(vectors: Out[FloatCube], chosen: Longs, scale: Float) -> bool:
    """Each row's last vector becomes the sum of the products of the chosen ones."""
    if vectors.shape[2] == 1:
        return False
    for row in range(len(vectors)):
        for i in range(vectors.shape[2]):
            total = squares = np.float32(0)
            for vector in chosen:
                value = vectors[row, np.uint64(vector), i]
                total, squares = total + value, squares + value * value
            vectors[row, vectors.shape[1] - 1, i] = (total * total - squares) * scale
    return True


@kernel
def back_through_pairs(delta: Out[FloatCube], vectors: FloatCube, chosen: Longs, scale: Float) -> bool:
    if vectors.shape[2] == 1:
        return False
    for row in range(len(vectors)):
        for i in range(vectors.shape[2]):
            total, given = np.float32(0), delta[row, delta.shape[1] - 1, i]
            for vector in chosen:
                total += vectors[row, np.uint64(vector), i]
            for vector in chosen:
                delta[row, np.uint64(vector), i] += (total - vectors[row, np.uint64(vector), i]) * scale * given
    return True
