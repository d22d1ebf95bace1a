"""``Recommender``: from a block of users to their best items, in this process or on an executor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain import checks
from sparktrain.data.columns.ids import IdColumn
from sparktrain.data.encoding.schema import require_columns
from sparktrain.errors import DataError
from sparktrain.inference.predictor import Predictor
from sparktrain.inference.recommending.shelf import Shelf
from sparktrain.inference.recommending.top import Top
from sparktrain.metrics import top_k

_USERS_AT_ONCE = 256
NO_PAIRS = "The test data has no pairs. Check the filters that made it."
Lists: TypeAlias = Any  # An Arrow array with a list for each user, or None.


@dataclass(frozen=True)
class Recommender(ABC):
    """``histories`` lists each user's events, as structs of the ``history_columns``. The other lists hold items."""

    predictor: Predictor
    k: int
    items: pa.Table | None = None  # Those that may be recommended.

    def __post_init__(self) -> None:
        checks.whole_number("k", self.k)
        if clashes := [name for name in self.columns if name.lower() in ("rank", "score")]:
            raise DataError(f"Recommendations have a column {clashes[0]!r} of their own. Rename it, and fit again.")
        if self.items is not None:
            self.require_items(self.items.schema, "items")
            if not len(self.shelf):
                raise DataError(f"items has none that the model knows. Check the ids in {self.item.column!r}.")

    @property
    def ids(self) -> list[IdColumn]:
        return [feature for feature in self.predictor.encoder.features if isinstance(feature, IdColumn)]

    @property
    def item(self) -> IdColumn:
        return self.ids[-1]

    @property
    @abstractmethod
    def user(self) -> IdColumn | None:
        """The column that reads users, unless they may be any values."""

    @property
    def columns(self) -> list[str]:
        """The names of the users and of the items in the results."""
        assert self.user is not None
        return [self.user.column, self.item.column]

    def history_columns(self, present: list[str] | None) -> list[str]:
        """What is read of a history with those columns, after the user. It refuses one that it cannot use or lacks."""
        if present is not None:
            raise ValueError(
                f"history is for a HistoryRecommender, and this is {self.predictor.model!r}. Leave it out."
            )
        return []

    @abstractmethod
    def _top(self, users: pa.Array, histories: Lists, excluded: tuple[np.ndarray, np.ndarray]) -> Top: ...

    @cached_property
    def shelf(self) -> Shelf:
        return Shelf.of(self.predictor, self.item, self.items)

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def item_type(self) -> pa.DataType:
        return self.item.ids_of(np.zeros(0, int)).type

    def require_users(self, schema: pa.Schema, name: str) -> None:
        require_columns(schema.names, self.columns[:1], "The model's column", name)
        if self.user is not None:
            self.user.require_type(schema.field(self.columns[0]).type)

    def require_items(self, schema: pa.Schema, name: str) -> None:
        require_columns(schema.names, [self.item.column], "The model's column", name)
        self.item.require_type(schema.field(self.item.column).type)

    def recommend(self, users: pa.Array, histories: Lists, excluded: Lists) -> Iterator[list[pa.Array]]:
        """Columns of users, items, ranks and scores."""
        for own, top in self._blocks(users, histories, excluded):
            items, scores = self.shelf.ids_at(top.items), pa.array(top.scores, pa.float64())
            yield [users[own].take(top.users), items, pa.array(top.ranks, pa.int32()), scores]

    def metrics(
        self, users: pa.Array, histories: Lists, excluded: Lists, relevant: pa.Array
    ) -> Iterator[list[pa.Array]]:
        """A column for each of ``top_k.NAMES``, with a value for each user."""
        for own, top in self._blocks(users, histories, excluded):
            (whose, items), wanted = self._pairs(relevant[own]), pc.list_value_length(relevant[own]).to_numpy()
            is_hit = np.isin(top.users << 32 | top.items, whose << 32 | items)
            found = top_k.by_user(top.users[is_hit], top.ranks[is_hit], wanted, self.k)
            yield [pa.array(found[name]) for name in top_k.NAMES]

    def _pairs(self, lists: Lists) -> tuple[np.ndarray, np.ndarray]:
        """The user and the place of each listed item that is on the shelf."""
        if lists is None:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        places = self.shelf.places_of(lists.flatten())
        return owners_of(lists)[places >= 0], places[places >= 0]

    def _blocks(self, users: pa.Array, histories: Lists, excluded: Lists) -> Iterator[tuple[slice, Top]]:
        for start in range(0, len(users), _USERS_AT_ONCE):
            own = slice(start, start + _USERS_AT_ONCE)
            history, left_out = (None if lists is None else lists[own] for lists in (histories, excluded))
            yield own, self._top(users[own], history, self._pairs(left_out))


def owners_of(lists: pa.Array) -> np.ndarray:
    """The index of the list that each element is in."""
    return np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
