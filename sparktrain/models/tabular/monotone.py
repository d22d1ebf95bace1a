"""The path by which monotone numbers reach the outputs. Each of its steps rises, whatever its parameters are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from sparktrain.data.symbolic import Array
from sparktrain.serialization import storable

UNITS = 16
RAMPS, UNITS_WEIGHTS = "ramp_weights", "unit_weights"
_UNIT_SCALE = 0.5


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Ramps:
    """A ramp climbs from 0 at one knot of a number to 1 at the next, and is then centred and scaled."""

    numbers: np.ndarray  # The place of each ramp's number in a batch.
    starts: np.ndarray
    widths: np.ndarray
    means: np.ndarray
    scales: np.ndarray  # Negative where the outputs must fall.

    @classmethod
    def between(cls, knots: np.ndarray, values: np.ndarray, number: int, direction: int) -> Ramps:
        """A number with more ramps gets lower ones, so that a step of the optimizer moves it less far."""
        starts, widths = knots[:-1].astype(np.float32), np.diff(knots).astype(np.float32)
        return cls(
            numbers=np.full(len(starts), number),
            starts=starts,
            widths=widths,
            means=np.clip((values[:, None] - starts) / widths, 0, 1).mean(axis=0, dtype=np.float64).astype(np.float32),
            scales=np.full(len(starts), direction * max(len(starts), 1) ** -0.5, np.float32),
        )

    @classmethod
    def joined(cls, parts: Sequence[Ramps]) -> Ramps:
        return cls(**{own.name: np.concatenate([vars(part)[own.name] for part in parts]) for own in fields(cls)})

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, chosen: np.ndarray) -> Ramps:
        return Ramps(**{name: values[chosen] for name, values in vars(self).items()})

    def of(self, numbers: Array) -> Array:
        climbed = (numbers.take(self.numbers, axis=1) - self.starts) / self.widths
        return (np.minimum(np.maximum(climbed, 0), 1) - self.means) * self.scales


class MonotonePass(NamedTuple):
    """``outputs = free + tanh(biases + ramps @ abs(ramp weights)) @ abs(unit weights)``, for each member.

    The rest of the network sees no monotone number. It gives ``biases`` and ``free``, side by side, so the other
    columns decide how steep the rise is and where it lies.
    """

    ramps: Array
    units: Array
    outputs: Array

    @staticmethod
    def shapes(ramps: Ramps, members: int, outputs: int) -> dict[str, tuple[int, ...]]:
        return {RAMPS: (members, len(ramps), UNITS), UNITS_WEIGHTS: (members, UNITS, outputs)}

    @staticmethod
    def initialize(named: Mapping[str, np.ndarray], random: np.random.Generator) -> None:
        """The units start on both sides of their bend, so that some can make a rise steeper and others level it off."""
        named["output_bias"][:UNITS] = np.linspace(-2, 2, UNITS)
        for name in (RAMPS, UNITS_WEIGHTS):
            named[name][:] = random.uniform(0, 0.1, named[name].shape)

    @classmethod
    def forward(cls, named: Mapping[str, np.ndarray], ramps: Array, given: Array) -> MonotonePass:
        units = np.tanh(given[:, :, :UNITS] + ramps @ np.abs(named[RAMPS]))
        return cls(ramps, units, given[:, :, UNITS:] + units @ (np.abs(named[UNITS_WEIGHTS]) * _UNIT_SCALE))

    def backward(
        self, named: Mapping[str, np.ndarray], gradients: Mapping[str, np.ndarray], delta: np.ndarray
    ) -> np.ndarray:
        """Fill in the path's gradients, and return that by what the rest of the network gave."""
        scaled = delta * _UNIT_SCALE
        by_biases = (scaled @ np.abs(named[UNITS_WEIGHTS]).transpose(0, 2, 1)) * (1 - self.units**2)
        gradients[UNITS_WEIGHTS][:] = self.units.transpose(0, 2, 1) @ scaled * np.copysign(1, named[UNITS_WEIGHTS])
        gradients[RAMPS][:] = self.ramps.T @ by_biases * np.copysign(1, named[RAMPS])
        return np.concatenate([by_biases, delta], axis=2)
