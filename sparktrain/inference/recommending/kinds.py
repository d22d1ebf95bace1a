"""Where the vector comes from for which items are sought: a user's row, a history, or another item."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparktrain.data.columns.ids import IdColumn
from sparktrain.data.encoding.encoder import read_weights
from sparktrain.data.encoding.schema import require_columns
from sparktrain.data.values import to_arrow
from sparktrain.data.vocabulary import UNKNOWN
from sparktrain.inference.predictor import Predictor
from sparktrain.inference.recommending.base import Lists, Recommender, owners_of
from sparktrain.inference.recommending.shelf import Shelf
from sparktrain.inference.recommending.top import Top, search
from sparktrain.models.factorization import MatrixFactorization
from sparktrain.models.history.model import HistoryRecommender
from sparktrain.models.history.questions import LONGEST_MEMORY, Histories, fading


def kind_for(predictor: Predictor) -> type[Recommender]:
    if not isinstance(predictor.model, MatrixFactorization | HistoryRecommender):
        raise TypeError(
            f"Recommending is for a MatrixFactorization or a HistoryRecommender, and this is {predictor.model!r:.200}. "
            "Score your own candidates with transform, or search its embeddings."
        )
    return ByHistory if predictor.encoder.events else ByRow


@dataclass(frozen=True)
class ByRow(Recommender):
    """A factorization's. One that ``is_reversed`` finds users for items."""

    is_reversed: bool = False

    @property
    def ids(self) -> list[IdColumn]:
        return super().ids[::-1] if self.is_reversed else super().ids

    @property
    def user(self) -> IdColumn:
        return self.ids[0]

    def _top(self, users: pa.Array, histories: Lists, excluded: tuple[np.ndarray, np.ndarray]) -> Top:
        named, head = self.predictor.network().named_parameters, self.predictor.encoder.labels[0]
        vectors = named[self.user.table][keys := self.user.rows_of(self.user.read(users))]
        gets_popular = (keys == UNKNOWN) & (not head.columns)  # A rating may be a bad one.
        biases, vectors[:, -1] = vectors[:, -1] + named["overall bias"], 1
        top = search(self.shelf, vectors, gets_popular, excluded, self.k)
        scores = head.predict((top.scores + biases[top.users])[:, None]).ravel()
        return top._replace(scores=np.where(gets_popular[top.users], top.scores, scores))


class ByHistory(Recommender):
    """An event's item counts if training knew it, or if it is among the described ``items``."""

    user = None

    @property
    def columns(self) -> list[str]:
        return [str(self.predictor.encoder.query), self.item.column]

    def history_columns(self, present: list[str] | None) -> list[str]:
        if present is None:
            raise ValueError("A HistoryRecommender knows users only by their events. Pass those as history.")
        encoder = self.predictor.encoder
        names = [self.item.column, *filter(None, [encoder.order])]
        require_columns(present, names, "The model's column", "history")
        return [*names, encoder.weight_column] if encoder.weight_column in present else names

    def vectors(self, histories: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Each user's vector, which ends in a 1 for the items' bias, and whether they have no event that counts."""
        encoder, (items, *others) = self.predictor.encoder, histories.flatten().flatten()
        assert encoder.events is not None
        moments = np.zeros(len(items)) if encoder.order is None else encoder.events.moments_of(others.pop(0))
        weights = read_weights(str(encoder.weight_column), others[0]) if others else np.ones(len(items))
        places, vectors = self._known(items)
        kept = (places >= 0) & (weights > 0)
        events = Histories.sorted(owners_of(histories)[kept], moments[kept], np.flatnonzero(kept), weights[kept])
        given = events.whole(len(histories), is_ordered=encoder.order is not None)
        parts = given.data, places[events.items[given.indices]], given.indptr
        sums = sparse.csr_array(parts, shape=(len(histories), len(vectors))) @ vectors
        return self._network.user_vectors(sums, given.sum(axis=1).reshape(-1, 1)), np.diff(given.indptr) == 0

    def _known(self, items: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Some vectors, after each item's place among them or -1."""
        rows, vectors = self.item.rows_of(self.item.checked(items)), self._network.item_vectors
        if self.items is None or self.shelf.new is None:
            return np.where(rows == UNKNOWN, -1, rows), vectors
        places = self.shelf.places_of(items)
        own = np.where((rows == UNKNOWN)[:, None], self.shelf.vectors[places], vectors[rows])
        return np.where((rows == UNKNOWN) & (places < 0), -1, np.arange(len(rows))), own

    @property
    def _network(self) -> Any:
        return self.predictor.network()

    def _top(self, users: pa.Array, histories: Lists, excluded: tuple[np.ndarray, np.ndarray]) -> Top:
        return search(self.shelf, *self.vectors(histories), excluded, self.k)

    def for_visitor(self, history: Any, exclude: Any) -> dict[str, Any]:
        """The columns of one visitor's items. Both arguments are lists of ids, and a history has its earliest first."""
        places, vectors = self._known(to_arrow(self.item.column, history))
        places, weights = places[places >= 0], np.ones(np.count_nonzero(places >= 0), np.float32)
        if self.predictor.encoder.order is not None:
            places = places[-LONGEST_MEMORY:]
            weights = fading(np.arange(len(places), dtype=np.float32)[::-1])
        left_out = np.zeros(0, int) if exclude is None else self.shelf.places_of(to_arrow(self.item.column, exclude))
        vector = self._network.user_vectors((weights @ vectors[places])[None], weights.sum())
        top = search(self.shelf, vector, np.array([not len(places)]), (0 * left_out, left_out), self.k)
        ids = self.shelf.ids_at(top.items).to_numpy(zero_copy_only=False)
        return {self.item.column: ids, "rank": top.ranks.astype(np.int32), "score": top.scores}


class Similar(Recommender):
    """Its users are items, and a score is the cosine of two vectors. An item that training lacked has none."""

    @property
    def user(self) -> IdColumn:
        return self.item

    @property
    def columns(self) -> list[str]:
        return [self.item.column, f"similar_{self.item.column}"]

    @cached_property
    def shelf(self) -> Shelf:
        shelf = Shelf.of(self.predictor, self.item)
        vectors = shelf.vectors[:, :-1]
        return replace(shelf, vectors=vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))

    def _top(self, users: pa.Array, histories: Lists, excluded: tuple[np.ndarray, np.ndarray]) -> Top:
        places = self.shelf.places_of(users)
        top = search(self.shelf, self.shelf.vectors[places], places < 0, (np.arange(len(places)), places), self.k)
        return Top(*(array[places[top.users] >= 0] for array in top))


def factors(predictor: Predictor, feature: IdColumn) -> np.ndarray:
    """A vector for each row of the users' or the items' table, such that their products are the predictions.

    The last two places carry the biases: a user has its own and a 1 there, and an item has a 1 and its own. The items'
    side also carries the overall bias, and the ratings' mean and scale.
    """
    named, labels = predictor.network().named_parameters, predictor.encoder.labels[0]
    vectors = np.pad(named[feature.table], ((0, 0), (0, 1)), constant_values=1)
    if feature.column == predictor.encoder.feature_columns[0]:
        return vectors
    vectors[:, -1], vectors[:, -2] = vectors[:, -2] + named["overall bias"], 1
    at_zero, at_one = labels.predict(np.array([[0.0], [1.0]])).ravel()
    vectors *= at_one - at_zero
    vectors[:, -1] += at_zero
    return vectors
