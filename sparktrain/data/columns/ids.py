"""Columns of ids, each of which picks a row of a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data import arrow, limits
from sparktrain.data.bags import Bag, PaddedBag
from sparktrain.data.batch import Span
from sparktrain.data.columns.base import (
    FEW_ROWS,
    FEWEST_ROWS_OF_AN_ID,
    MANY_ROWS,
    OUT_OF_FEATURES,
    Choice,
    Column,
    Field,
)
from sparktrain.data.columns.categories import NULLS, CategoryColumn, finder, require_every_digit
from sparktrain.data.columns.ports import GraphInput, padded
from sparktrain.data.columns.tensors import Padded, Sequences
from sparktrain.data.normalize import Normalizer
from sparktrain.data.sql_types.collations import keys_of, one_spelling
from sparktrain.data.statistics import Counts
from sparktrain.data.symbolic import Array
from sparktrain.data.vocabulary import UNKNOWN, IdCounts, Vocabulary, digests_of
from sparktrain.errors import DataError, Message, option
from sparktrain.serialization import storable


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class IdColumn(Column[pa.Array, IdCounts]):
    """A feature for each row of the vocabulary. Null, rare and unseen ids set the first, and a bag's add up to 1.

    Attributes:
        reader: Reads single ids as it would read categories.
        most_flags: With no more values than this, the column is fitted as the ``reader``'s categories.
        is_tensor: The model gets the rows' numbers, and not features.
        own_type: That of a training column of whole numbers or dates, in which results give its ids.
    """

    reader: CategoryColumn
    vocabulary: Vocabulary | None = None
    min_count: int = 1
    most_flags: int = 0
    is_bag: bool = False
    is_tensor: bool = False
    own_type: str | None = None

    kind = "id"

    @classmethod
    def chosen(cls, choice: Choice) -> IdColumn | None:
        own = choice.type.value_type if (is_bag := arrow.is_list(choice.type)) else choice.type
        is_coded = choice.is_categorical and not (pa.types.is_nested(own) or pa.types.is_null(own))
        if not (choice.ids and (arrow.is_text(own) or is_coded)):
            return None
        reader = CategoryColumn.chosen(choice._replace(type=own))
        assert reader
        return cls(
            column=choice.name,
            reader=reader,
            min_count=choice.ids.min_count,
            most_flags=0 if is_bag else choice.ids.most_flags,
            is_bag=is_bag,
            own_type=str(own) if pa.types.is_signed_integer(own) else "date32" if pa.types.is_date(own) else None,
        )

    @property
    def example(self) -> Any:
        return [self.reader.example] if self.is_bag else self.reader.example

    @property
    def rows_in_a_batch(self) -> int:  # type: ignore[override]
        return 4 * FEW_ROWS if self.is_bag else MANY_ROWS

    @property
    def holds_text(self) -> bool:
        return self.reader.holds_text

    @property
    def rank(self) -> int:
        return int(self.is_bag)

    @property
    def may_be_empty(self) -> bool:
        return self.is_bag

    @property
    def _known(self) -> Vocabulary:
        assert self.vocabulary is not None
        return self.vocabulary

    @cached_property
    def _by_key(self) -> Vocabulary:
        """The vocabulary in which to look up the ids' keys in their collation."""
        if self.collation is None:
            return self._known
        return replace(self._known, ids=keys_of(self._known.ids, self.collation))

    @property
    def collation(self) -> str | None:
        return self.reader.collation

    @property
    def named_reader(self) -> CategoryColumn:
        return replace(self.reader, column=self.column)

    @property
    def table(self) -> str:
        """The column's name in training, which stays when a pipeline renames it."""
        return self.reader.column

    def accepts(self, kind: pa.DataType) -> bool:
        if not self.is_bag:
            return self.reader.accepts(kind)
        return arrow.is_list(kind) and (pa.types.is_null(kind.value_type) or self.reader.accepts(kind.value_type))

    def read(self, array: pa.Array) -> pa.Array:
        if not self.is_bag:
            return self.named_reader.read(array)
        bags = array if arrow.is_list(array.type) else array.cast(pa.list_(pa.null()))
        offsets = np.cumsum(np.r_[0, pc.list_value_length(bags).fill_null(0).to_numpy()])
        return pa.LargeListArray.from_arrays(offsets, self.named_reader.read(bags.flatten()).dictionary_decode())

    def _elements(self, values: pa.Array) -> pa.DictionaryArray:
        return pc.dictionary_encode(values.flatten(), "encode") if self.is_bag else values

    def summarize(self, values: pa.Array) -> IdCounts:
        return self.summarize_weighted(values, None)

    def summarize_weighted(self, values: pa.Array, weights: np.ndarray | None) -> IdCounts:
        elements = self._elements(values)
        distinct, codes = elements.dictionary, elements.indices.to_numpy()
        if self.is_bag:  # An id that one bag repeats is still in one row.
            pairs = np.unique(np.repeat(np.arange(len(values)), np.diff(values.offsets)) << 32 | codes)
            codes, weights = pairs & 0xFFFFFFFF, None if weights is None else weights[pairs >> 32]
        counts = np.bincount(codes, minlength=len(distinct))
        self.named_reader.require_short(distinct)
        is_valid = distinct.is_valid().to_numpy(zero_copy_only=False)
        nulls = int(counts[~is_valid].sum()) + (int((np.diff(values.offsets) == 0).sum()) if self.is_bag else 0)
        kept = is_valid & (counts > 0)
        ids, totals = distinct.filter(kept), None if weights is None else np.bincount(codes, weights, len(kept))[kept]
        return IdCounts.of(ids.cast(pa.large_string()) if arrow.is_text(ids.type) else ids, counts[kept], nulls, totals)

    def merge(self, one: IdCounts, other: IdCounts) -> IdCounts:
        self._require_within_limit((merged := one.merge(other)).least_distinct)
        return merged

    def _require_within_limit(self, ids: int) -> None:
        if ids > limits.MAX_IDS:
            cause = f"Column {self.column!r} has more than {limits.MAX_IDS:,} different values, the limit for ids. "
            remedy = "Hash them into fewer: pass ", option("hash_features", [self.column]), ", or make the column "
            others = f"F.xxhash64({self.column!r}) % {limits.MAX_IDS // 2}. If it is a row id, leave it "
            raise DataError(Message(cause, *remedy, others, OUT_OF_FEATURES, "."))

    def _collated(self, summary: IdCounts) -> IdCounts:
        """Count ids that are equal in the collation as one."""
        if self.collation is None:
            return summary
        _, ids, counts, weights = summary.whole
        known = self.reader.categories if self.vocabulary is None else self.vocabulary.ids
        return IdCounts.of(one_spelling(ids, counts, known, self.collation), counts, summary.nulls, weights)

    def fit(self, summary: IdCounts, rows: int, normalizer: Normalizer) -> tuple[Column, None]:
        _, ids, counts, _ = (summary := self._collated(summary)).whole
        if self.most_flags and (len(ids) <= self.most_flags or counts.max() < self.min_count):
            return self.named_reader.fit(_as_categories(summary), rows, normalizer)
        is_id = rows >= FEWEST_ROWS_OF_AN_ID and len(ids) >= 0.95 * counts.sum() > 0 and not self.is_bag
        unfilled = replace(self, vocabulary=Vocabulary.empty(), missing=summary.nulls, looks_like_id=is_id)
        return unfilled.grown(summary), None

    def grown(self, summary: IdCounts) -> Column:
        """Categories that become too many for flags keep their order, and are the vocabulary's first ids."""
        known, (_, ids, counts, weights) = self.vocabulary, (summary := self._collated(summary)).whole
        if known is None:
            assert self.reader.categories is not None
            if len(self.reader.categories) + len(self.reader.unseen(ids)) <= self.most_flags:
                return self.reader.grown(_as_categories(summary))
            first = self.reader.categories.drop_null()
            first = first.cast(pa.large_string()) if arrow.is_text(first.type) else first
            known = Vocabulary.empty().extended(first, np.full(len(first), self.min_count), 0, 0)
        if pa.types.is_floating(ids.type):
            require_every_digit(self.column, ids)
        ids = self.named_reader.converted(ids, known.ids.type) if len(known.ids) else ids
        vocabulary = known.extended(ids, counts, summary.nulls, self.min_count, weights)
        self._require_within_limit(max(len(ids), len(vocabulary.ids)))
        own_type = self.own_type
        try:
            ids.cast(own_type or ids.type)
        except pa.ArrowInvalid:  # A warm start has brought ids that the first column's type cannot hold.
            own_type = None
        return replace(self, vocabulary=vocabulary, own_type=own_type, reader=replace(self.reader, categories=None))

    def waiting_rows(self, values: pa.Array) -> np.ndarray | None:
        if self.is_bag or self.min_count < 2:
            return None
        if self.vocabulary is None:
            return self.reader.waiting_rows(values)
        is_present = np.asarray(values.dictionary.is_valid())[values.indices.to_numpy()]
        return np.flatnonzero(is_present & (self.rows_of(values) == UNKNOWN))

    def rows_of(self, values: pa.DictionaryArray) -> np.ndarray:
        known, distinct = self._by_key, keys_of(values.dictionary, self.collation)
        if not len(known.ids):
            return np.zeros(len(values), np.int32)
        if distinct.type == pa.float32() and known.ids.type == pa.float64():  # 0.1 is another number in each.
            known = replace(known, ids=known.ids.cast(pa.float32(), safe=False))
        return known.rows_of(self.named_reader.converted(distinct, known.ids.type)).take(values.indices.to_numpy())

    def ids_of(self, rows: np.ndarray | None = None) -> pa.Array:
        """The ids of those rows, or else of all but the unknown one."""
        ids = self._known.ids if rows is None else self._known.ids.take(rows - 1)
        if arrow.is_text(ids.type):
            return ids.cast(pa.string()) if rows is not None or ids.nbytes < 2**31 else ids
        return ids.cast(self.own_type) if self.own_type else ids

    def _bags(self, values: pa.Array) -> Sequences:
        """An empty bag holds one unknown id."""
        rows, offsets = self.rows_of(self._elements(values)), values.offsets.to_numpy()
        lengths = np.diff(offsets)
        return Sequences.of(np.insert(rows, offsets[:-1][lengths == 0] - offsets[0], 0), np.maximum(lengths, 1))

    def stable(self, array: pa.Array, values: pa.Array) -> Any:
        if not self.is_bag:
            return values
        sums = np.cumsum(np.append(np.uint64(0), digests_of(values.flatten())))
        return np.diff(sums[values.offsets.to_numpy()]) >> np.uint64(12)

    def field(self, values: pa.Array) -> Field:
        if not self.is_bag:
            return Field(ids=self.rows_of(values).astype(np.int64))
        lengths = np.diff((bags := self._bags(values)).offsets)
        shares = Bag(bags.offsets, bags.values, np.repeat((1 / lengths).astype(np.float32), lengths)).matrix(self.width)
        shares.sum_duplicates()
        return Field(ids=Bag.of_matrix(shares))

    def unseen_rows(self, values: pa.Array) -> np.ndarray | None:
        return None if self.is_bag else self.rows_of(values) == UNKNOWN

    def read_one(self, value: object) -> Field:
        return self.read_as_a_table(value) if self.is_bag else Field(ids=np.array([self._find(value)]))

    @cached_property
    def _find(self) -> Callable[[Any], int]:
        return finder(self._known.ids, self.collation, 1, lambda value: self.read_as_a_table(value).ids.item())

    def graph_input(self) -> GraphInput:
        single = self.named_reader.graph_lookup(self._known.ids, is_bag=self.is_bag)
        if not self.is_bag:
            return single._replace(
                read=lambda x: single.read(x) + 1 if self.is_tensor else Field(ids=single.read(x) + 1)
            )

        def read(x: Array) -> Field | Padded:
            places, is_given = single.read(x)
            counts = is_given.astype(np.float32).sum(axis=1, keepdims=True)
            rows = np.concatenate([places + 1, (counts * 0).astype(np.int64)], axis=1)
            mask = np.concatenate([is_given, counts == 0], axis=1)  # An empty bag holds one unknown id.
            shares = mask.astype(np.float32) / np.maximum(counts, 1)
            return Padded(rows, mask) if self.is_tensor else Field(ids=PaddedBag(rows, shares))

        def feed(array: pa.Array) -> Sequence[np.ndarray]:
            bags, null = self.checked(array), NULLS[single.ports[0].example.dtype.kind][0]
            return [padded(single.feed(bags.flatten())[0], pc.list_value_length(bags).to_numpy(), null)]

        return single._replace(read=read, feed=feed)

    def tensor(self, values: pa.Array) -> np.ndarray | Sequences:
        if not self.is_bag:
            return self.rows_of(values).astype(np.int64)
        bags = self._bags(values)
        return Sequences(bags.values.astype(np.int64), bags.offsets)

    @property
    def span(self) -> Span:
        return Span(ids=1 if self.is_tensor else len(self._known))

    @property
    def values_in_a_row(self) -> float:
        return 1

    def names(self) -> list[str]:
        if self.is_tensor:
            return [self.column]
        return [f"{self.column} is unknown", *(f"{self.column}={value}" for value in self._known.ids.to_pylist())]

    def treatment(self) -> str:
        others = "null, rare and unseen" if self.min_count > 1 else "null and unseen"
        bag = "; an array is a bag" if self.is_bag else ""
        return f"a row for each of {len(self._known.ids):,} ids, and one for {others} ones{bag}"


def _as_categories(summary: IdCounts) -> Counts:
    ids: Any
    _, ids, counts, _ = summary.whole
    ids = ids.cast(pa.string()) if arrow.is_text(ids.type) else ids
    if summary.nulls:
        ids, counts = pa.concat_arrays([ids, pa.nulls(1, ids.type)]), np.append(counts, summary.nulls)
    return Counts.of(ids, counts, counts)
