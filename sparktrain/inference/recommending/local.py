"""Recommending for local tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.columns.base import Choice
from sparktrain.data.columns.categories import CategoryColumn
from sparktrain.data.encoding.local_tables import column_names_of, local_table
from sparktrain.errors import DataError
from sparktrain.inference.recommending.base import NO_PAIRS, Lists, Recommender
from sparktrain.metrics import top_k


def is_table(given: object) -> bool:
    return isinstance(given, Mapping) or hasattr(given, "columns")


def listed(given: Any) -> Any:
    """One id as a list of it, and a set as a list."""
    is_one = isinstance(given, str | bytes) or not hasattr(given, "__len__")
    return [given] if is_one else list(given) if isinstance(given, set | frozenset) else given


def ids_table(name: str, given: Any, column: str, others: Sequence[str] = ()) -> pa.Table:
    """A table, a list of ids or one id, as a table with those of the columns that it has."""
    if isinstance(given, Mapping) and column in given and not others:
        given = given[column]
    if not is_table(given):
        return local_table(name, {column: listed(given)})
    return local_table(name, given, [column, *others])


def recommend(recommender: Recommender, users: Any, history: Any, exclude: Any) -> pa.Table:
    table = ids_table("users", history if users is None else users, recommender.columns[0])
    recommender.require_users(table.schema, "history" if users is None else "users")
    distinct, names = pc.unique(table[recommender.columns[0]]), [*recommender.columns, "rank", "score"]
    found = recommender.recommend(distinct, *_lists(recommender, distinct, history, exclude))
    schema = pa.schema(zip(names, [distinct.type, recommender.item_type, pa.int32(), pa.float64()], strict=True))
    return pa.Table.from_batches([pa.record_batch(arrays, names) for arrays in found], schema)


def evaluate(recommender: Recommender, test: Any, history: Any, exclude: Any) -> dict[str, float]:
    users, relevant = _distinct_items(recommender, test, "the test data")
    if not len(users):
        raise DataError(NO_PAIRS)
    events, excluded = _lists(recommender, users, history, exclude)
    blocks = zip(*recommender.metrics(users, events, excluded, relevant), strict=True)
    means = {name: pc.mean(pa.chunked_array(own)).as_py() for name, own in zip(top_k.NAMES, blocks, strict=True)}
    return {**means, "users": len(users)}


def histories(recommender: Recommender, history: Any) -> Sequence[pa.Array] | None:
    """The distinct users, and each one's list of events."""
    names = recommender.history_columns(None if history is None else column_names_of(history))
    if history is None:
        return None
    table = _pairs(recommender, history, "history", names[1:])
    events = pa.StructArray.from_arrays(
        [table[name].combine_chunks() for name in names], list(map(str, range(len(names))))
    )
    return _by_user(table[recommender.columns[0]], events)


def _lists(recommender: Recommender, users: pa.Array, history: Any, exclude: Any) -> list[Lists]:
    excluded = None if exclude is None else _distinct_items(recommender, exclude, "exclude")
    return [own and _for_users(recommender, users, *own) for own in (histories(recommender, history), excluded)]


def _pairs(recommender: Recommender, pairs: Any, name: str, others: Sequence[str] = ()) -> pa.Table:
    table = local_table(name, pairs, list(dict.fromkeys([*recommender.columns, *others])))
    recommender.require_users(table.schema, name)
    recommender.require_items(table.schema, name)
    return table


def _distinct_items(recommender: Recommender, pairs: Any, name: str) -> Sequence[pa.Array]:
    table = _pairs(recommender, pairs, name).select(recommender.columns).rename_columns(["user", "item"])
    table = table.filter(table["item"].is_valid()).group_by(["user", "item"], use_threads=False).aggregate([])
    return _by_user(table["user"], table["item"].combine_chunks())


def _by_user(users: pa.ChunkedArray, values: pa.Array) -> Sequence[pa.Array]:
    coded = pc.dictionary_encode(users.combine_chunks(), "encode")
    codes = coded.indices.to_numpy()
    ends, order = np.cumsum(np.bincount(codes)), np.argsort(codes, kind="stable")
    return coded.dictionary, pa.LargeListArray.from_arrays(np.r_[0, ends], values.take(order))


def _for_users(recommender: Recommender, users: pa.Array, owners: pa.Array, lists: pa.Array) -> pa.Array:
    """The owners' lists in the order of the users, with null for one who has none."""
    if not len(owners):
        return pa.nulls(len(users), lists.type)
    own = Choice(
        recommender.columns[0], pa.int64() if pa.types.is_null(owners.type) else owners.type, is_categorical=True
    )
    reader = recommender.user.named_reader if recommender.user else CategoryColumn.chosen(own)
    assert reader is not None
    owners, users = (reader.read(ids).dictionary_decode() for ids in (owners, users))
    return lists.take(pc.index_in(reader.converted(users, owners.type), owners))
