"""What a survey of the training rows decides about a network for tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparktrain.data.batch import Span
from sparktrain.data.dataset import DataSet
from sparktrain.data.shards.survey import Survey
from sparktrain.models.signature import Signature
from sparktrain.serialization import storable

_WIDEST_EMBEDDED_VECTOR = 256
SMALL, LARGE, HUGE = 250_000, 4_000_000, 1_000_000_000  # The rows at which the rules are stated.


def by_rows(rows: int, small: float, large: float, huge: float | None = None) -> float:
    """A rule's value for that many rows. Between the stated ones, it goes by a power of the rows."""
    values = np.log([small, large, large if huge is None else huge])
    return float(np.exp(np.interp(math.log(rows), np.log([SMALL, LARGE, HUGE]), values)).round(9))


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    hidden_layer_sizes: Sequence[int]
    embedding_size: int
    ensemble_size: int
    knots: np.ndarray  # A rising row for each embedded number, padded with its last value.
    masses: np.ndarray  # The share of the training rows that is at each knot.
    step_height: float  # How fast an embedding can bend between two knots.
    counts: np.ndarray  # For each flag, the training rows that set it.
    prior: np.ndarray  # The best outputs that ignore the features.
    prior_loss: float
    tolerated_noise: float  # The share of the prior's loss above which dropout starts.
    label_smoothing: float
    interacting: Sequence[int] = ()  # The vectors whose products, pair by pair, add up to one more.

    @classmethod
    def of(cls, signature: Signature, survey: Survey) -> Architecture:
        """A small table gets smoother embeddings, more members and earlier dropout. A large one is in no danger of
        being memorized, so it gets one member without dropout, and a huge one wider layers.

        A regression needs less dropout. Counts get still less, as dropout in their logarithm lowers the total.
        """
        columns, sample, rows = signature.layout.spans, survey.sample, survey.rows
        is_regression, vectors = signature.head.task == "regression", max(vectors_of_columns(columns)[1], 1)
        knots, masses = knots_and_masses(sample.features, most_knots(columns))
        prior, prior_loss = prior_and_loss(signature, sample)
        size = min(max(math.log10(rows / 1000) / 2, 0), 1)  # From 0 at a thousand rows to 1 at 100,000.
        room = int(by_rows(rows, 64, 96, 192))  # For a row's vectors, in fours of values.
        least_noise = 0.55 if signature.head.has_log_link else 0.4 if is_regression else 0.1
        return cls(
            hidden_layer_sizes=tuple(32 * round(by_rows(rows, 4, 4, most)) for most in (16, 8)),
            embedding_size=max(min(room // vectors, 4), 16 // vectors, 1) * 4,
            ensemble_size=8 if rows < 5000 else round(by_rows(rows, 4, 1)),
            knots=knots,
            masses=masses,
            step_height=min(0.25 + size / 2, 0.5),
            counts=survey.counts,
            prior=prior,
            prior_loss=prior_loss,
            tolerated_noise=0.35 * size + math.log2(by_rows(rows, 1, 2)) + least_noise,
            label_smoothing=0.0 if is_regression else 0.5 / rows,
            interacting=_interacting(columns),
        )


def most_knots(columns: Sequence[Span]) -> int:
    return min(max(8192 // max(vectors_of_columns(columns)[1], 1), 16), 128)


def _interacting(columns: Sequence[Span]) -> list[int]:
    """Choose the vectors to multiply. Such a product tells a user's taste, and layers learn it slowly."""
    are_many = [bool(span.ids) or (span.flags > 50 and not span.numbers) for span in columns]
    own = vectors_of_columns(columns)[0][are_many].tolist()
    return own if len(own) > 1 and any(span.ids for span in columns) else []


def embedded_numbers(columns: Sequence[Span]) -> np.ndarray:
    """Find all numbers but those of a wide vector, such as an image, which reach the first layer as they are."""
    return np.flatnonzero(np.repeat([_embedded(span) > 0 for span in columns], [span.numbers for span in columns]))


def vectors_of_columns(columns: Sequence[Span]) -> tuple[np.ndarray, int]:
    """Which of a row's vectors each column's flags or ids add to, and how many vectors there are.

    The embedded numbers come first. Their flags, such as "is null", add to their own.
    """
    numbers, vectors, found = 0, sum(map(_embedded, columns)), []
    for column in columns:
        found.append(numbers if _embedded(column) else vectors)
        has_own = bool(column.flags or column.ids) and not _embedded(column)
        numbers, vectors = numbers + _embedded(column), vectors + has_own
    return np.array(found), vectors


def _embedded(column: Span) -> int:
    return column.numbers if column.numbers <= _WIDEST_EMBEDDED_VECTOR else 0


def knots_and_masses(sample: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    rows = [_knots(values, most) for values in sample.T]
    knots = np.zeros((len(rows), max([2, *map(len, rows)])), np.float32)
    masses = np.zeros_like(knots)
    for number, (own, values) in enumerate(zip(rows, sample.T, strict=True)):
        knots[number] = np.pad(own, (0, knots.shape[1] - len(own)), "edge")
        nearest = np.rint(np.interp(values, own, np.arange(len(own)))).astype(int)
        masses[number] = np.bincount(nearest, minlength=knots.shape[1]) / len(values)
    return knots, masses


def _knots(values: np.ndarray, most: int) -> np.ndarray:
    """Quantiles, closer together in the tails. A very common value counts as one step, which leaves room for others."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= most:
        return distinct
    for _ in range(8):
        counts = np.minimum(counts, counts.sum() / most)
    tail = np.array([1 / 3, 1 / 9, 1 / 27])
    body = most - 2 * len(tail)
    levels, ends = np.r_[tail / body, np.linspace(0, 1, body), 1 - tail / body], np.cumsum(counts)
    return np.unique(distinct[np.searchsorted(ends / ends[-1], levels)])


def prior_and_loss(signature: Signature, sample: DataSet) -> tuple[np.ndarray, float]:
    """Find the best constant outputs and their loss. Steps follow the gradient's sign, and halve when it turns."""
    sample = sample[:: 1 + len(sample) * signature.outputs // 2**19]
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights
    prior, before = np.zeros((2, signature.outputs))
    steps = np.full(signature.outputs, 0.5)
    for _ in range(20):
        losses, derivatives = signature.head.loss(np.tile(prior, (len(sample), 1)), sample.labels)
        signs = np.sign(weights @ derivatives)
        steps[signs * before < 0] /= 2
        prior, before = prior - steps * signs, signs
    return prior.astype(np.float32), signature.head.typical(weights * losses)
