"""How a number becomes a vector: by interpolating between the vectors of the two knots around it."""

from __future__ import annotations

import numpy as np

from sparktrain.data.symbolic import Array, Bins, take
from sparktrain.kernels import embeddings as kernels
from sparktrain.models.tabular.architecture import Architecture

_GLITCHES = 0.002  # The share of numbers that training moves to a random knot.
_MOST_MOVED, _RECENCY, _UNDATED = 0.5, 6, 0.5


class Knots:
    """Finds numbers among their knots. A key counts through all the numbers' knots."""

    def __init__(self, knots: np.ndarray) -> None:
        gaps = np.diff(knots, append=np.float32(-np.inf))
        self._knots, self._gaps = knots.ravel(), np.where(gaps > 0, gaps, 1).ravel()
        self._bins = Bins(knots[:, 1:].copy())
        self._firsts, self._distinct = np.arange(len(knots)) * knots.shape[1], (gaps > 0).sum(axis=1) + 1
        self._least, self._most, self._length = knots[:, 0], knots[:, -1], knots.shape[1]

    def around(self, numbers: Array) -> tuple[Array, Array]:
        """The keys and the weights of the knot below each number, and then those of the knot above it."""
        numbers = numbers.astype(np.float32, copy=False)
        if isinstance(numbers, np.ndarray) and len(numbers) > 1:
            keys, weights = (np.empty((len(numbers), 2 * len(self._firsts)), kind) for kind in (np.int64, np.float32))
            if kernels.between_knots(numbers, self._knots, self._gaps, self._length, keys, weights):
                return keys, weights
        within = np.minimum(np.maximum(numbers, self._least), self._most)
        below = self._bins.of(within) + self._firsts
        past = (within - take(self._knots, below)) / take(self._gaps, below)  # A NaN stays.
        keys = np.concatenate([below, below + (past > 0).astype(np.int64)], axis=1)
        return keys, np.concatenate([1 - past, past], axis=1)

    def glitch(self, keys: np.ndarray, weights: np.ndarray, random: np.random.Generator) -> None:
        """Move a few numbers to a random knot, so that the network learns to bear odd values."""
        count = len(self._firsts)
        chosen = random.integers(len(keys) * count, size=random.binomial(len(keys) * count, _GLITCHES))
        rows, whose = np.divmod(chosen, count)
        keys[rows, whose] = self._firsts[whose] + random.integers(self._distinct[whose])
        weights[rows, whose], weights[rows, count + whose] = 1, 0

    def blur_time(self, keys: np.ndarray, weights: np.ndarray, trend: int, random: np.random.Generator) -> None:
        """Prepare the network for times after the last knot of a trend, whose season is the next two numbers.

        Late rows often move to that knot, which so learns the recent level and not the last days' own. And many rows
        lose their date, so that the other columns explain all that they can.
        """
        count, first, knots = len(self._firsts), self._firsts[trend], self._distinct[trend]
        chances = random.random((2, len(keys)), np.float32)
        late = np.flatnonzero(chances[0] < _MOST_MOVED * ((keys[:, trend] - first) / knots) ** _RECENCY)
        keys[late, trend], weights[late, trend], weights[late, count + trend] = first + knots - 1, 1, 0
        weights.reshape(len(keys), 2, count)[chances[1] < _UNDATED, :, trend : trend + 3] = 0


class Basis:
    """The linear map from a number's parameters to its knots' vectors, which are centred on the training rows.

    The first parameter is a line through the knots, and each other one a step between two of them. So what one row
    teaches reaches all the values on its side of a step.
    """

    def __init__(self, architecture: Architecture) -> None:
        knots, masses = architecture.knots.astype(np.float64), architecture.masses.astype(np.float64)
        centred = knots - (masses * knots).sum(axis=1, keepdims=True)
        spread = np.sqrt((masses * centred**2).sum(axis=1, keepdims=True))
        scores = centred / np.where(spread > 0, spread, 1)
        line = scores / np.sqrt(1 + scores**2 / 9)  # It levels off at three standard deviations.
        heights = architecture.step_height * (np.diff(knots, prepend=np.inf) > 0)
        means = heights * np.cumsum(masses[:, ::-1], axis=1)[:, ::-1]
        self._shape = np.stack([line - (masses * line).sum(axis=1, keepdims=True), heights, means], dtype=np.float32)
        self.line, self._heights, self._means = self._shape[:, :, :, None]

    def vectors(self, parameters: np.ndarray) -> np.ndarray:
        """Both have the shape (numbers, knots, embedding size)."""
        vectors = np.zeros_like(parameters)
        if not kernels.vectors_at_knots(parameters, self._shape, vectors):
            steps = self._heights * parameters
            steps[:, 0] = (-self._means * parameters).sum(axis=1)
            vectors += np.cumsum(steps, axis=1) + self.line * parameters[:, :1]
        return vectors

    def backward(self, of_vectors: np.ndarray, gradient: np.ndarray) -> None:
        """Fill in the gradient by the parameters from that by the vectors, which is used up."""
        gradient.fill(0)
        if not kernels.back_through_knots(of_vectors, self._shape, gradient):
            gradient[:, 0] += (self.line * of_vectors).sum(axis=1)
            from_here_on = np.cumsum(of_vectors[:, ::-1], axis=1)[:, ::-1]
            gradient += self._heights * from_here_on
            gradient -= self._means * from_here_on[:, :1]
