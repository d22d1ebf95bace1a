"""Columns of categories."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.arrow import is_binary, is_text
from sparktrain.data.batch import Span
from sparktrain.data.columns.base import (
    FEWEST_ROWS_OF_AN_ID,
    LARGEST_PLAIN,
    MANY_ROWS,
    OUT_OF_FEATURES,
    Choice,
    Column,
    Field,
)
from sparktrain.data.columns.clock import INSTANT, is_time, on_the_clock
from sparktrain.data.columns.ports import NULL_ID, NULL_TEXT, ROWS, GraphInput, Port, clock_seconds, plain, unix_seconds
from sparktrain.data.limits import MAX_CATEGORIES, MAX_CATEGORY_BYTES
from sparktrain.data.normalize import Normalizer
from sparktrain.data.sql_types.collations import graph_obstacle, graph_positions, keys_of, one_spelling, respelled
from sparktrain.data.statistics import Counts
from sparktrain.data.symbolic import Array, positions, take
from sparktrain.errors import Advice, DataError, Message, option
from sparktrain.serialization import storable

_MOST_VALUES_IN_A_DICT = 2**18  # Larger vocabularies are searched as they are.
# What stands for null in an ONNX graph, and for a value that is neither null nor known, by NumPy's kind of type.
NULLS: dict[str, tuple[Any, str]] = {"O": (NULL_TEXT, "U+2400"), "i": (NULL_ID, "-2**63"), "f": (np.nan, "NaN")}
_UNSEEN: dict[str, Any] = {"O": 2 * NULL_TEXT, "i": NULL_ID + 1, "f": -np.finfo(float).max}


def comparable(column: str, array: pa.Array, kind: pa.DataType | None = None) -> pa.Array:
    """Values that are equal when a person would call them so, as ``kind``: NaN is null, and -0.0 is 0.0.

    pandas turns whole numbers with gaps into floats, so numbers convert. Text never does: "007" is not 7.

    Raises:
        pyarrow.ArrowException: When the values are of another sort than ``kind``.
    """
    if pa.types.is_floating(array.type):
        array = pc.if_else(pc.is_nan(array), None, pc.add(array, pa.scalar(0, array.type)))
    if getattr(array.type, "tz", None):
        array = array.cast(INSTANT, safe=False)
    if kind is None or array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if is_text(array.type) != is_text(kind):
        raise pa.ArrowTypeError("text and other values do not compare")
    if pa.types.is_floating(array.type) and not pa.types.is_floating(kind):
        require_every_digit(column, array)
    return array.cast(kind)


def require_every_digit(column: str, floats: pa.Array) -> None:
    """Above some size, a float stands for several whole numbers, and so cannot tell ids apart."""
    largest = pc.max(pc.abs(floats)).as_py() or 0
    if np.inf > largest >= 2 ** (24 if floats.type == pa.float32() else 53):
        raise DataError(
            f"Column {column!r} has codes as large as {largest:.6g} in {floats.type}, which has lost their last "
            'digits. Keep them whole numbers from their source on: in pandas, the dtype "Int64" allows gaps.'
        )


def require_short(column: str, values: pa.Array, *remedy: str | Advice) -> None:
    """A category or a class is saved with the model, and goes to every task."""
    if is_text(values.type) or is_binary(values.type):
        longest = pc.max(pc.binary_length(values)).as_py() or 0
        if longest > MAX_CATEGORY_BYTES:
            limit = f"the limit for a category or a class is {MAX_CATEGORY_BYTES:,}"
            cause = f"Column {column!r} has a value of {longest:,} bytes, but {limit}. "
            raise DataError(Message(cause, *remedy, ", or filter out such rows."))


def collated(counts: Counts, known: pa.Array | None, collation: str | None) -> Counts:
    """Count strings that are equal in the collation as one value."""
    if collation is None:
        return counts
    return Counts.of(one_spelling(counts.values, counts.rows, known, collation), counts.weights, counts.rows)


def _repeated(counts: Counts) -> pa.Array:
    """The values that several rows have, and any null. A lone value may name a person, and its weight their label."""
    return counts.values.filter(pc.or_(pa.array(counts.rows > 1), counts.values.is_null()))


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class CategoryColumn(Column[pa.DictionaryArray, Counts]):
    """One flag for each value that several training rows have, and for any null. Any other value sets no flag."""

    holds_text: bool = True
    categories: pa.Array | None = None
    time_zone: str | None = None  # For dates and timestamps, which are compared by that zone's clock.
    collation: str | None = None  # Strings that are equal in it are one category, under their commonest spelling.

    kind = "category"
    rows_in_a_batch = MANY_ROWS

    @classmethod
    def chosen(cls, choice: Choice) -> CategoryColumn | None:
        name, kind = choice.name, choice.type
        if choice.is_categorical and (pa.types.is_nested(kind) or pa.types.is_null(kind)):
            raise DataError(
                f"Column {name!r} is {kind}, but a category is a single value. Leave it out of categorical."
            )
        if not (choice.is_categorical or is_text(kind)):
            return None
        zone = choice.time_zone if is_time(kind) else None
        return cls(column=name, holds_text=is_text(kind), time_zone=zone, collation=choice.collation)

    @property
    def example(self) -> Any:
        return "2000-01-01" if self.time_zone else "example" if self.holds_text else 0

    def accepts(self, kind: pa.DataType) -> bool:
        if self.time_zone is not None:
            return is_time(kind) or is_text(kind)
        return not pa.types.is_nested(kind) and is_text(kind) == self.holds_text

    def read(self, array: pa.Array) -> pa.DictionaryArray:
        """Give codes into the batch's own distinct values, which are far cheaper than strings to shuffle."""
        if pa.types.is_integer(array.type):
            array = array.cast(pa.int64())  # So that a code too large for the training column's type is just unseen.
        if self.time_zone is not None:
            array = on_the_clock(self.column, array, self.time_zone)
        return pc.dictionary_encode(comparable(self.column, array), null_encoding="encode")

    def require_short(self, values: pa.Array) -> None:
        hash_it = "If it is text, pass ", option("hash_features", [self.column])
        require_short(self.column, values, *(hash_it if self.holds_text else ("Leave it ", OUT_OF_FEATURES)))

    def summarize(self, values: pa.DictionaryArray) -> Counts:
        self.require_short(values.dictionary)
        rows = np.bincount(values.indices, minlength=len(values.dictionary))
        return self._within_limit(Counts.of(values.dictionary.filter(rows > 0), rows[rows > 0], rows[rows > 0]))

    def merge(self, one: Counts, other: Counts) -> Counts:
        return self._within_limit(one.merge(other))

    def _within_limit(self, counts: Counts) -> Counts:
        if len(counts) > MAX_CATEGORIES:
            limit = f"more than {MAX_CATEGORIES:,} different values, the limit for categories"
            hash_it = "If it is text or has very many values, pass ", option("hash_features", [self.column])
            embed = Advice("TabularClassifier or TabularRegressor", "--model tabular")
            others = ". If it is a row id, leave it ", OUT_OF_FEATURES, ". If it holds numbers or dates, cast it."
            embed_it = " If it holds ids that repeat, ", embed, " learns a vector for each."
            raise DataError(Message(f"Column {self.column!r} has {limit}. ", *hash_it, *others, *embed_it))
        return counts

    def fit(self, summary: Counts, rows: int, normalizer: Normalizer) -> tuple[Column, None]:
        if pa.types.is_floating(summary.values.type):
            require_every_digit(self.column, summary.values)
        summary = collated(summary, None, self.collation)
        missing = int(summary.rows[-1]) if summary.values.null_count else 0
        is_id = rows >= FEWEST_ROWS_OF_AN_ID and len(summary) >= 0.95 * rows
        return replace(self, categories=_repeated(summary), missing=missing, looks_like_id=is_id), None

    def grown(self, summary: Counts) -> Column:
        assert self.categories is not None
        if not len(new := self.unseen(_repeated(collated(summary, self.categories, self.collation)))):
            return self
        if len(self.categories) + len(new) > MAX_CATEGORIES:
            warnings.warn(
                f"Column {self.column!r} has {len(new):,} new values, which would pass the limit of "
                f"{MAX_CATEGORIES:,} categories, so they set no flag. A network for tables takes millions of ids.",
                stacklevel=2,
            )
            return self
        known = self.categories.cast(new.type) if pa.types.is_null(self.categories.type) else self.categories
        return replace(self, categories=pa.concat_arrays([known, self.converted(new, known.type)]))

    def waiting_rows(self, values: pa.DictionaryArray) -> np.ndarray:
        is_unseen = (self._codes_of(values.dictionary) < 0) & np.asarray(values.dictionary.is_valid())
        return np.flatnonzero(is_unseen[values.indices.to_numpy()])

    def unseen_rows(self, values: pa.DictionaryArray) -> np.ndarray:
        return self.field(values).code < 0

    def unseen(self, distinct: pa.Array) -> pa.Array:
        return distinct.filter(self._codes_of(distinct) < 0)

    def converted(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        try:
            return comparable(self.column, values, kind)
        except pa.ArrowException:
            raise self._wrong_type(values.type) from None

    def field(self, values: pa.DictionaryArray) -> Field:
        return Field(code=self._codes_of(values.dictionary).astype(np.int64).take(values.indices.to_numpy()))

    def read_one(self, value: object) -> Field:
        return Field(None, self._find(value))

    @cached_property
    def _find(self) -> Callable[[Any], int]:
        return finder(self.categories, self.collation, 0, lambda value: self.read_as_a_table(value).code)

    def graph_input(self) -> GraphInput:
        found = self.graph_lookup(self.categories)
        return found._replace(read=lambda x: Field(code=found.read(x)))

    def graph_lookup(self, known: pa.Array, *, is_bag: bool = False) -> GraphInput:
        """An input that reads each value's place among the known ones, or -1; and for a bag, where it is not padding.

        ONNX has no null, so a reserved value stands for it. The empty string does too, unless training had that value.
        """
        if pa.types.is_null(known.type):
            known = known.cast(pa.string() if self.holds_text else pa.float64())
        keys, zone = plain(known.drop_null()), self.time_zone
        kind, is_valid = keys.dtype.kind, known.is_valid().to_numpy(zero_copy_only=False)
        (null, null_name), unseen = NULLS[kind], _UNSEEN[kind]
        if reserved := [value for value in (null, unseen) if value in keys]:
            raise ValueError(
                f"Column {self.column!r} had the value {reserved[0]!r} in training, which a graph keeps for null and "
                "unseen values. Replace it, and fit again."
            )
        has_empty = kind == "O" and "" in plain(keys_of(known, self.collation))
        nulls = np.array([null, ""] if kind == "O" and not has_empty else [null], keys.dtype)
        places, null_place = np.r_[np.flatnonzero(is_valid), -1], np.r_[np.flatnonzero(~is_valid), -1][0]
        are_dates = zone is not None and not (keys % 86_400).any()

        def is_null(x: Array) -> Array:
            return np.isnan(x) if kind == "f" else positions(nulls, x) >= 0

        def found(x: Array) -> Array:
            x = x.astype(np.float32).astype(np.float64) if known.type == pa.float32() else x
            codes = graph_positions(keys if len(keys) else np.array([unseen], keys.dtype), x, self.collation)
            if not known.null_count and len(keys):
                return codes
            return np.where(is_null(x), null_place, take(places, codes))

        def read(x: Array) -> Array:
            if is_bag:
                return found(x), ~is_null(x)
            if zone is None:
                return found(x)
            codes = found(clock_seconds(self.column, x, zone))
            return np.maximum(codes, found(x)) if are_dates else codes  # A date comes as its midnight in UTC.

        def feed(array: pa.Array) -> list[np.ndarray]:
            """A value that the graph would take for null goes as an unseen one, and so does a null within a bag."""
            values = respelled(self.checked(array).dictionary_decode(), known, self.collation)
            if zone is not None and not is_bag and values.null_count < len(values):
                return [unix_seconds(self.column, values, zone)]
            given = plain(self.converted(values, pa.int64() if pa.types.is_integer(known.type) else known.type))
            is_taken = np.isnan(given) if kind == "f" else np.isin(given, nulls)
            is_taken &= is_bag | values.is_valid().to_numpy(zero_copy_only=False)
            return [np.where(is_taken, np.array(unseen, given.dtype), given)]

        what = "Unix seconds" if zone else "Bytes in hexadecimal" if is_binary(known.type) else "A category or an id"
        example = np.full((ROWS, 2) if is_bag else ROWS, "" if keys.dtype == object else 0, keys.dtype)
        null_name += " or the empty string" * (len(nulls) > 1)
        meaning = f"A bag of ids, padded with {null_name}." if is_bag else f"{what}. Null is {null_name}."
        return GraphInput(
            [Port(self.column, example, meaning, is_bag)], read, feed, graph_obstacle(keys, self.collation)
        )

    def _codes_of(self, distinct: pa.Array) -> np.ndarray:
        assert self.categories is not None
        known = self.categories.cast(distinct.type) if pa.types.is_null(self.categories.type) else self.categories
        if distinct.type == pa.float32() and known.type == pa.float64():
            known = known.cast(pa.float32(), safe=False)  # 0.1 in float32 is not the 0.1 of float64.
        keys = keys_of(self.converted(distinct, known.type), self.collation)
        return pc.index_in(keys, keys_of(known, self.collation)).fill_null(-1).to_numpy()

    @property
    def span(self) -> Span:
        """A column without categories has one flag that no row sets, so that it keeps its place in the network."""
        assert self.categories is not None
        return Span(codes=[max(len(self.categories), 1)])

    @property
    def values_in_a_row(self) -> float:
        return 1

    @property
    def flags_seen(self) -> int:
        return self.width

    def names(self) -> list[str]:
        assert self.categories is not None
        values = self.categories.to_pylist()
        if self.time_zone is not None:
            values = [value and str(value).removesuffix(" 00:00:00") for value in values]
        names = [f"{self.column} is null" if value is None else f"{self.column}={value}" for value in values]
        return names or [f"{self.column} (unused)"]

    def treatment(self) -> str:
        assert self.categories is not None
        return f"a flag for each of {len(self.categories):,} categories; a rare or unseen value sets no flag"


def finder(known: pa.Array, collation: str | None, first: int, otherwise: Callable[[Any], int]) -> Callable[[Any], int]:
    """Make a function that finds one value's code: text and whole numbers in a dict, and others with ``otherwise``.

    The codes count from ``first``, and an unseen value has the one before.
    """
    kinds = (str,) if is_text(known.type) else (int, np.int64) if pa.types.is_integer(known.type) else ()
    if not kinds or len(known) > _MOST_VALUES_IN_A_DICT:
        return otherwise
    codes, null = {value: code for code, value in enumerate(known.to_pylist(), first)}, otherwise(None)

    def find(value: Any) -> int:
        if type(value) in kinds and (type(value) is str or abs(value) < LARGEST_PLAIN):
            return codes.get(value, first - 1) if collation is None or value in codes else otherwise(value)
        return null if value is None or (type(value) is float and value != value) else otherwise(value)

    return find
