"""The passes of ``models/tabular`` between its matrix products."""

from __future__ import annotations

import numpy as np

from sparktrain.kernels.kernel import FloatRows, Floats, Longs, Out, kernel


@kernel
def activate_members(
    products: FloatRows,
    gains: FloatRows,
    biases: FloatRows,
    scales: FloatRows,
    kept: Floats,
    offsets: Longs,
    outputs: Out[FloatRows],
) -> bool:
    one, half, quarter = np.float32(1), np.float32(0.5), np.float32(0.25)
    rows = len(outputs) // len(gains)
    for member in range(len(gains)):
        gain, bias, scale = gains[member], biases[member], scales[member]
        shift = (member - member * len(products) // len(outputs)) * rows  # Several members may share their products.
        for row in range(member * rows, (member + 1) * rows):
            z, mask, output = products[row - shift], kept[offsets[row] :], outputs[row]
            for i in range(len(gain)):
                x = z[i] * gain[i] + bias[i]
                t = x * half
                t = -one if t < -one else one if t > one else t
                output[i] = x * (half + t * (half + quarter - t * t * quarter)) * scale[i] * mask[i]
    return True


@kernel
def back_through_members(
    delta: Out[FloatRows],
    products: FloatRows,
    gains: FloatRows,
    biases: FloatRows,
    scales: FloatRows,
    kept: Floats,
    offsets: Longs,
    of_gains: Out[FloatRows],
    of_biases: Out[FloatRows],
    of_scales: Out[FloatRows],
) -> bool:
    """The gradients start as zeros. A loop that touched every array would not be vectorized, so there are two."""
    if gains.shape[1] == 1:  # NumPy adds up a lone column in another order.
        return False
    one, half, quarter = np.float32(1), np.float32(0.5), np.float32(0.25)
    rows = len(delta) // len(gains)
    for member in range(len(gains)):
        gain, bias, scale = gains[member], biases[member], scales[member]
        of_gain, of_bias, of_scale = of_gains[member], of_biases[member], of_scales[member]
        shift = (member - member * len(products) // len(delta)) * rows
        for row in range(member * rows, (member + 1) * rows):
            z, mask, own = products[row - shift], kept[offsets[row] :], delta[row]
            for i in range(len(gain)):
                x = z[i] * gain[i] + bias[i]
                t = x * half
                t = -one if t < -one else one if t > one else t
                gate, passed = half + t * (half + quarter - t * t * quarter), own[i] * mask[i]
                of_scale[i] += passed * (x * gate)
                own[i] = passed * scale[i] * (gate + t * (half + quarter) * (one - t * t))
            for i in range(len(gain)):
                of_bias[i] += own[i]
                of_gain[i] += own[i] * z[i]
                own[i] *= gain[i]
    return True
