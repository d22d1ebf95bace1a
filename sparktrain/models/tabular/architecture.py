"""What a survey of the training rows decides about a network for tables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain.data.batch import Span
from sparktrain.data.dataset import DataSet
from sparktrain.data.shards.survey import Survey
from sparktrain.models.signature import Signature
from sparktrain.models.tabular.monotone import Ramps
from sparktrain.serialization import storable

_WIDEST_EMBEDDED_VECTOR, _KNOTS_OF_RAMPS = 256, 48
_ROWS_FOR_FEWER_MEMBERS, _FEWEST_YEARS_OF_A_SEASON = 100_000, 0.99
_WEIGHTS_OF_NETWORKS = 1_000_000  # In their embeddings and first layers together.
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
    networks: int = 1  # The members fall into so many equal groups, which share no weights with each other.
    shrinkage: float = 0.0  # The L2 penalty on the embeddings, over the dropout rate.
    ramps: Ramps | None = None  # For any monotone numbers. Those have a single knot, and so no embedding.

    @classmethod
    def of(cls, signature: Signature, survey: Survey, given: Mapping[str, Any]) -> Architecture:
        """A small table gets smoother embeddings, separate networks and earlier dropout. A large one is in no danger
        of being memorized, so it gets one member without dropout, and a huge one wider layers.

        A regression needs less dropout. Counts get still less, as dropout in their logarithm lowers the total. A ranker
        measures no noise, so its dropout follows the rows alone.

        Args:
            given: The sizes that the user chose.
        """
        columns, sample, rows = signature.layout.spans, survey.sample, survey.rows
        head, vectors = signature.head, max(vectors_of_columns(columns)[1], 1)
        knots, masses = knots_and_masses(sample.features * are_heeded(columns), most_knots(columns))
        prior, prior_loss = prior_and_loss(signature, sample)
        size = min(max(math.log10(rows / 1000) / 2, 0), 1)  # From 0 at a thousand rows to 1 at 100,000.
        room = int(by_rows(rows, 64, 96, 192))  # For a row's vectors, in fours of values.
        least_noise = 0.55 if head.has_log_link else {"regression": 0.4, "classification": 0.1}.get(head.task, -0.5)
        sizes: dict[str, Any] = {
            "hidden_layer_sizes": tuple(32 * round(by_rows(rows, 4, 4, most)) for most in (16, 8)),
            "embedding_size": max(min(room // vectors, 4), 16 // vectors, 1) * 4,
            **given,
        }
        most = _most_networks(columns, knots.size, sizes) if rows <= SMALL else 1
        has_many = rows < 5000 or (rows < _ROWS_FOR_FEWER_MEMBERS and most >= 8)
        members = sizes.setdefault("ensemble_size", 8 if has_many else round(by_rows(rows, 4, 1)))
        return cls(
            **sizes,
            networks=max(count for count in range(1, min(most, members) + 1) if members % count == 0),
            shrinkage=20 / rows,
            ramps=ramps_for(sample.features, columns),
            knots=knots,
            masses=masses,
            step_height=min(0.25 + size / 2, 0.5),
            counts=survey.counts,
            prior=prior,
            prior_loss=prior_loss,
            tolerated_noise=0.35 * size + math.log2(by_rows(rows, 1, 2)) + least_noise,
            label_smoothing=0.5 / rows if head.task == "classification" else 0.0,
            interacting=_interacting(columns),
        )


def _most_networks(columns: Sequence[Span], knots: int, sizes: Mapping[str, Any]) -> int:
    """Each step and round costs by the weights, so a wide table or one with text affords fewer separate networks."""
    size, units = sizes["embedding_size"], sizes["hidden_layer_sizes"][0]
    rows_of_tables = knots + sum(span.flags + span.ids // 4 for span in columns)  # A step touches few of the ids.
    inputs = vectors_of_columns(columns)[1] * size + sum(span.numbers - _embedded(span) for span in columns)
    return max(_WEIGHTS_OF_NETWORKS // max(rows_of_tables * size + inputs * units, 1), 1)


def _directions(columns: Sequence[Span]) -> np.ndarray:
    """For each embedded number, 1 if the outputs must rise with it, -1 if they must fall, and otherwise 0."""
    return np.repeat([span.direction for span in columns], list(map(_embedded, columns)))


def are_heeded(columns: Sequence[Span]) -> np.ndarray:
    """Mark the embedded numbers that get knots. Monotone ones have ramps in their place.

    The season of a time gets none before training has seen a whole year, as it would only stand in for the trend.
    """
    heeded = _directions(columns) == 0
    spans = [span.years for span in columns if span.years is not None]
    for trend, years in zip(trends_of(columns), spans, strict=True):
        heeded[trend + 1 : trend + 3] = years >= _FEWEST_YEARS_OF_A_SEASON
    return heeded


def trends_of(columns: Sequence[Span]) -> list[int]:
    """The place of each time's trend among the embedded numbers."""
    return vectors_of_columns(columns)[0][[span.years is not None for span in columns]].tolist()


def ramps_for(sample: np.ndarray, columns: Sequence[Span]) -> Ramps | None:
    directions, places = _directions(columns), embedded_numbers(columns)
    parts = [
        Ramps.between(_knots(sample[:, at], _KNOTS_OF_RAMPS), sample[:, at], places[at], directions[at])
        for at in np.flatnonzero(directions)
    ]
    return Ramps.joined(parts) if parts else None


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
    if signature.head.query is not None:  # A sample of rows has no whole queries, so a ranker measures no noise.
        return np.zeros(signature.outputs, np.float32), 0.0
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
