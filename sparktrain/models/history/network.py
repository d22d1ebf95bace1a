"""A vector and a bias for each item. A user's vector is the direction of the sum of their events' items."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sparktrain.data.batch import Batch
from sparktrain.data.dataset import DataSet
from sparktrain.data.heads.queries import numbers_of, queries_of, starts_of
from sparktrain.data.indexing import distinct
from sparktrain.data.symbolic import Array
from sparktrain.data.vocabulary import UNKNOWN
from sparktrain.models.base import Network
from sparktrain.models.history.catalogue import Catalogue
from sparktrain.models.history.questions import Histories, Questions
from sparktrain.models.negatives import Negatives, single_ids
from sparktrain.models.signature import Signature
from sparktrain.optim.rows import RowGradient
from sparktrain.randomness import generator

DESCRIPTIONS, TURN = "descriptions of items", "turn of histories"
NO_ROW_SCORES = "A HistoryRecommender scores items for a history, and not single rows. Call recommend."
_LENGTH = 4.0  # Of a user's vector.
_FIRST_SPREAD = 0.03
_BIAS_DAMPING = 0.1  # The bias's gradient would fill a row's sum of squares, and so hold back its vector.
_HALF_KNOWN = 2  # A described item with so many events goes by its description alone half of the time.
_SHARE_OF_FOLDS = 0.25  # In the loss, where there is an order.
_EVENNESS = 0.25  # An event weighs its user's number of events to the power of minus this.
_PRIOR_OF_TRENDS, _WEIGHT_OF_TRENDS = 2.0, 1.5  # An item that is rising tends to rise on.


class _Step(NamedTuple):
    """A minibatch's items. Events and negatives name them by their place among the distinct ``keys``."""

    keys: np.ndarray
    used: np.ndarray  # The row of the table for each key, which for a described one may be the unknown row.
    vectors: np.ndarray
    events: Histories
    drawn: np.ndarray
    corrections: np.ndarray  # Of the negatives' scores, for their chances of being drawn.
    central: np.ndarray
    masses: np.ndarray  # The central items' shares in the centre.
    seen: sparse.csr_array  # For each user, which of the negatives are among their own events.


class HistoryNetwork(Network):
    """An item's vector is its row of the table, plus a row for each feature of its description. The bias comes last.

    A history's items are measured from the centre, the mean of the popular items. Otherwise what all items share
    would add up in a long history, and swing from step to step. The loss is a softmax over all items but the user's
    own others. It is estimated from a sample that a minibatch shares.

    Products of the same vectors say the same in both directions. So with an order, one dense matrix turns the sum of a
    history towards what follows it.
    """

    def __init__(
        self, signature: Signature, catalogue: Catalogue, rank: int, l2: float, negatives: int, dtype: type = np.float32
    ) -> None:
        self._layout, self._ids, self.is_ordered = signature.layout, signature.ids[0], signature.head.order is not None
        self.catalogue, self._rank, self._l2 = catalogue, rank, l2
        self._negatives = Negatives(self._ids.counts, negatives)
        self._flat = np.zeros(rank * rank * self.is_ordered, dtype)
        self.named_parameters = {TURN: self._flat.reshape(rank, rank)} if self.is_ordered else {}

    def initialize(self, random: np.random.Generator) -> None:
        """The turn starts as none."""

    def first_tables(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        """An item's bias starts at its popularity."""
        overall, width = self.catalogue.overall, len(self.catalogue.places)
        items = random.standard_normal((len(overall), self._rank + 1), np.float32)
        items *= _FIRST_SPREAD
        items[:, -1] = np.log((overall + 1) / (overall.mean() + 1))
        items[UNKNOWN] = 0
        return {self._ids.column: items} | ({DESCRIPTIONS: np.zeros((width, self._rank + 1), "f4")} if width else {})

    def described(self, rows: np.ndarray, descriptions: sparse.csr_array) -> np.ndarray:
        """The vectors of items with those rows of the table and those descriptions."""
        vectors = self.named_parameters[self._ids.column].take(rows, axis=0)
        return vectors + descriptions @ self.named_parameters[DESCRIPTIONS] if descriptions.shape[1] else vectors

    @cached_property
    def item_vectors(self) -> np.ndarray:
        """Those that recommend, for a trained network. A bias is moved by how far the item has lately risen."""
        lately, overall = self.catalogue.lately, self.catalogue.overall
        vectors = self.described(np.arange(len(overall)), self.catalogue.descriptions)
        expected = overall * (lately.sum() / overall.sum())
        vectors[:, -1] += _WEIGHT_OF_TRENDS * np.log((lately + _PRIOR_OF_TRENDS) / (expected + _PRIOR_OF_TRENDS))
        vectors[UNKNOWN] = 0
        return vectors

    @cached_property
    def _centre(self) -> np.ndarray:
        central, masses = self.catalogue.central
        return masses @ self.item_vectors[central, :-1]

    def user_vectors(self, sums: Array, weights: Array) -> Array:
        """From the weighted sums of their events' ``item_vectors``, and a column of those events' total weights.

        Each ends in a 1, for the items' bias. This runs on symbols too.
        """
        return _unit(_turned(sums[:, :-1] - weights * self._centre, self.named_parameters.get(TURN)))[0]

    def forward(self, features: Any) -> Array:
        raise TypeError(NO_ROW_SCORES)

    def _step(self, rows: DataSet, random: np.random.Generator) -> _Step:
        items, is_first = single_ids(Batch.of(rows.features, self._layout).ids[0]), np.zeros(len(rows), np.int64)
        is_first[starts_of(queries_of(rows.labels))] = 1
        drawn, expected = self._negatives.drawn(random)
        central, masses = self.catalogue.central
        keys, places = distinct(np.concatenate([items, drawn, central]).astype(np.int32))
        items, drawn, central = np.split(places, np.cumsum([len(items), len(drawn)]))
        weights = np.ones(len(rows), np.float32) if rows.weights is None else rows.weights
        events = Histories.sorted(np.cumsum(is_first) - 1, numbers_of(rows.labels), items, weights)
        descriptions, used = self.catalogue.descriptions[keys], keys
        if descriptions.shape[1]:
            is_kept = random.random(len(keys)) * (_HALF_KNOWN + self._ids.counts[keys]) >= _HALF_KNOWN
            used = np.where(is_kept, keys, UNKNOWN)
        own = sparse.csr_array((np.ones(len(rows), bool), (events.users, events.items)), (is_first.sum(), len(keys)))
        vectors = self.described(used, descriptions)
        return _Step(keys, used, vectors, events, drawn, np.log(expected), central, masses, own[:, drawn])

    def _loss(self, rows: DataSet, random: np.random.Generator) -> tuple[float, np.ndarray, np.ndarray, _Step]:
        """Also give the gradient by the turn, and that by the step's vectors with their penalty."""
        step = self._step(rows, random)
        events, gradient = step.events, np.zeros_like(step.vectors)
        evened = np.bincount(events.users)[events.users] ** -_EVENNESS
        shares, of_folds = events.weights * evened / evened.sum(), _SHARE_OF_FOLDS if self.is_ordered else 1
        loss, by_turn = _answer(step, Questions.of_folds(events, random), shares * of_folds, None, gradient)
        if self.is_ordered:
            turn = self.named_parameters[TURN]
            of_next, by_turn = _answer(step, Questions.of_next(events), shares * (1 - of_folds), turn, gradient)
            loss += of_next
        penalties = self._l2 * np.bincount(events.items, shares, len(step.keys)).astype(gradient.dtype)
        gradient[:, :-1] += penalties[:, None] * step.vectors[:, :-1]
        return loss, by_turn, gradient, step

    def score(self, rows: DataSet) -> tuple[np.ndarray, float]:
        return np.zeros((len(rows), 1)), self._loss(rows, generator(0, "negatives"))[0] * len(rows)

    def loss_and_gradient(self, minibatch: DataSet) -> tuple[float, np.ndarray]:
        loss, by_turn, gradient, step = self._loss(minibatch, self.random)
        gradient[:, -1] *= _BIAS_DAMPING
        ones, entries = np.ones(len(gradient), gradient.dtype), sparse.coo_array(self.catalogue.descriptions[step.keys])
        found = {self._ids.column: RowGradient.of(step.used, gradient, np.arange(len(gradient)), ones)[0]}
        if entries.nnz:
            found[DESCRIPTIONS] = RowGradient.of(entries.col, gradient, entries.row, entries.data)[0]
        self.row_gradients = found
        return loss, by_turn.ravel()


def _turned(sums: Array, turn: np.ndarray | None) -> Array:
    return sums if turn is None else sums + sums @ turn


def _unit(sums: Array) -> tuple[Array, Array]:
    """The users' vectors, and the factor that brought each to its length. A sum of nothing stays zero."""
    factors = _LENGTH / np.sqrt(np.square(sums).sum(axis=1, keepdims=True) + 1e-12)
    return np.concatenate([sums * factors, factors / factors], axis=1), factors


def _answer(
    step: _Step, questions: Questions, shares: np.ndarray, turn: np.ndarray | None, gradient: np.ndarray
) -> tuple[float, np.ndarray]:
    """Give the loss of the questions, in which each event has that share, and its gradient by any turn.

    That by the step's vectors is added to ``gradient``.
    """
    vectors, items, asked, count = step.vectors, step.events.items, questions.asked, len(questions.users)
    given, others = questions.given, vectors[step.drawn]
    given = sparse.csr_array((given.data, items[given.indices], given.indptr), shape=(count, len(vectors)))
    weights = given @ np.ones(len(vectors), vectors.dtype)
    sums = (given @ vectors - np.outer(weights, step.masses @ vectors[step.central]))[:, :-1]
    users, factors = _unit(_turned(sums, turn))
    others[:, -1] -= step.corrections
    odds, scores = users @ others.T, np.einsum("ij,ij->i", users[asked], vectors[items])
    odds[step.seen[questions.users].nonzero()] = -np.inf
    largest = odds.max(axis=1)
    np.maximum.at(largest, asked, scores)
    odds -= largest[:, None]
    np.exp(odds, out=odds)
    own = np.exp(scores - largest[asked])
    totals = odds @ np.ones(odds.shape[1], odds.dtype) + np.bincount(asked, own, count)

    scales = (np.bincount(asked, shares, count) / totals).astype(odds.dtype)[:, None]
    answers = sparse.csr_array((own * scales[asked, 0] - shares.astype(own.dtype), (asked, items)), shape=given.shape)
    by_sums = scales * (odds @ others) + answers @ vectors
    by_sums[:, -1] = 0
    by_sums[:, :-1] -= users[:, :-1] * (np.einsum("ij,ij->i", users, by_sums)[:, None] / _LENGTH**2)
    by_sums *= factors
    by_turn = np.zeros(0, np.float32) if turn is None else sums.T @ by_sums[:, :-1]
    by_sums[:, :-1] = _turned(by_sums[:, :-1], None if turn is None else turn.T)
    gradient += answers.T @ users + given.T @ by_sums
    gradient[step.drawn] += odds.T @ (users * scales)
    gradient[step.central] -= np.outer(step.masses, weights @ by_sums)
    return float(shares @ ((np.log(totals) + largest)[asked] - scores)), by_turn
