"""Optimizer steps in one pass. The operations are those of the rules in ``optim/``, in the same order.

``gradient`` holds values for runs of parameters, one after another. A dense gradient is a single run. ``decay`` is the
share of a parameter that is added to its gradient.
"""

from __future__ import annotations

import numpy as np

from sparktrain.kernels.kernel import Float, Floats, Longs, Out, kernel


@kernel
def adam(
    parameters: Out[Floats],
    gradient: Floats,
    starts: Longs,
    lengths: Longs,
    first: Out[Floats],
    second: Out[Floats],
    decay: Float,
    shrink: Float,
    beta1: Float,
    beta2: Float,
    epsilon: Float,
    rate: Float,
) -> bool:
    done = 0
    for run in range(len(starts)):
        at = slice(starts[run], starts[run] + lengths[run])
        p, m, v, given = parameters[at], first[at], second[at], gradient[done:]
        for i in range(len(p)):
            g = given[i] + p[i] * decay if decay else given[i]
            mean, square = m[i] * beta1 + g, v[i] * beta2 + g * g
            m[i], v[i], p[i] = mean, square, p[i] * shrink - mean / (np.sqrt(square) + epsilon) * rate
        done += len(p)
    return True


@kernel
def root_of_squares(
    parameters: Out[Floats],
    gradient: Floats,
    starts: Longs,
    lengths: Longs,
    squares: Out[Floats],
    decay: Float,
    kept: Float,
    added: Float,
    epsilon: Float,
    rate: Float,
) -> bool:
    """RMSProp, and AdaGrad where all is ``kept`` and all is ``added``."""
    done = 0
    for run in range(len(starts)):
        at = slice(starts[run], starts[run] + lengths[run])
        p, v, given = parameters[at], squares[at], gradient[done:]
        for i in range(len(p)):
            g = given[i] + p[i] * decay if decay else given[i]
            square = v[i] * kept + g * g * added
            v[i], p[i] = square, p[i] - g / (np.sqrt(square) + epsilon) * rate
        done += len(p)
    return True


@kernel
def momentum(
    parameters: Out[Floats],
    gradient: Floats,
    starts: Longs,
    lengths: Longs,
    velocity: Out[Floats],
    decay: Float,
    kept: Float,
    nesterov: bool,
    rate: Float,
) -> bool:
    """Where nothing is ``kept``, ``velocity`` is not used."""
    done = 0
    for run in range(len(starts)):
        at = slice(starts[run], starts[run] + lengths[run])
        p, v, given = parameters[at], velocity[at], gradient[done:]
        for i in range(len(p)):
            g = given[i] + p[i] * decay if decay else given[i]
            if kept:
                moving = v[i] = v[i] * kept + g
                g = g + moving * kept if nesterov else moving
            p[i] -= g * rate
        done += len(p)
    return True
