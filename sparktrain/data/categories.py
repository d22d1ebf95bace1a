"""Columns of categories and of text as features."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from sparktrain.data import vectors
from sparktrain.data.features import FEWEST_ROWS_OF_AN_ID, Feature, one_hot
from sparktrain.data.limits import MAX_CATEGORIES
from sparktrain.data.normalize import Normalizer
from sparktrain.data.summaries import Counts
from sparktrain.errors import DataError
from sparktrain.plain import storable

DEFAULT_HASH_BUCKETS = 2**20
_PUNCTUATION = ".,;:!?'\""  # Around a lone word. Other marks may be part of an id.


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_word_list(kind: pa.DataType) -> bool:
    return vectors.is_list(kind) and is_text(kind.value_type)


def comparable(array: pa.Array, kind: pa.DataType | None = None) -> pa.Array:
    """Values that are equal when a person would call them so, as ``kind``: NaN is null, and -0.0 is 0.0.

    pandas turns whole numbers with gaps into floats, so numbers convert. Text never does: "007" is not 7.

    Raises:
        pyarrow.ArrowException: When the values are of another sort than ``kind``.
    """
    if pa.types.is_floating(array.type):
        array = pc.if_else(pc.is_nan(array), None, pc.add(array, pa.scalar(0, array.type)))
    if kind is None or array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if is_text(array.type) != is_text(kind):
        raise pa.ArrowTypeError("text and other values do not compare")
    return array.cast(kind)


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class CategoryFeature(Feature):
    """One flag for each value seen in training, null included. Any other value sets no flag."""

    holds_text: bool = True
    categories: pa.Array | None = None

    kind = "category"

    def accepts(self, kind: pa.DataType) -> bool:
        return not pa.types.is_nested(kind) and is_text(kind) == self.holds_text

    def read(self, array: pa.Array) -> pa.DictionaryArray:
        """Codes into the batch's own distinct values, which are far cheaper than strings to deal and to shuffle."""
        if pa.types.is_integer(array.type):
            array = array.cast(pa.int64())  # So that a code too large for the training column's type is just unseen.
        return pc.dictionary_encode(comparable(array), null_encoding="encode")

    def summarize(self, values: pa.DictionaryArray) -> Counts:
        rows = np.bincount(values.indices, minlength=len(values.dictionary))
        return self._within_limit(Counts.of(values.dictionary.filter(rows > 0), rows[rows > 0], rows[rows > 0]))

    def merge(self, one: Counts, other: Counts) -> Counts:
        return self._within_limit(one.merge(other))

    def _within_limit(self, counts: Counts) -> Counts:
        if len(counts) > MAX_CATEGORIES:
            raise DataError(
                f"Column {self.column!r} has more than {MAX_CATEGORIES:,} different values, the limit for categories. "
                f"If it is text or has very many values, pass hash_features=[{self.column!r}]. "
                "If it is a row id, leave it out of features. If it holds numbers or dates, cast it."
            )
        return counts

    def fit(self, summary: Counts, rows: int, normalizer: Normalizer) -> tuple[Feature, None]:
        missing = int(summary.rows[-1]) if summary.values.null_count else 0
        is_id = rows >= FEWEST_ROWS_OF_AN_ID and len(summary) >= 0.95 * rows
        return replace(self, categories=summary.values, missing=missing, looks_like_id=is_id), None

    def entries(self, values: pa.DictionaryArray) -> sparse.coo_array:
        assert self.categories is not None
        try:
            distinct = comparable(values.dictionary, self.categories.type)
        except pa.ArrowException:
            raise self._wrong_type(values.dictionary.type) from None
        return one_hot(pc.index_in(distinct, self.categories).fill_null(-1).to_numpy()[values.indices], self.width)

    @property
    def width(self) -> int:
        assert self.categories is not None
        return len(self.categories)

    @property
    def values_in_a_row(self) -> float:
        return 1

    def names(self) -> list[str]:
        assert self.categories is not None
        values = self.categories.to_pylist()
        return [f"{self.column} is null" if value is None else f"{self.column}={value}" for value in values]

    def treatment(self) -> str:
        return f"a flag for each of {self.width:,} categories; one not seen in training sets no flag"


@dataclass(frozen=True, eq=False)
class _HashSummary:
    used: np.ndarray
    entries: int
    missing: int

    def merge(self, other: _HashSummary) -> _HashSummary:
        used = np.union1d(self.used, other.used)
        return _HashSummary(used, self.entries + other.entries, self.missing + other.missing)


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class HashedFeature(Feature):
    """Counts of tokens, by the CRC-32 of each token modulo ``buckets``. Only buckets used in training get a feature.

    Text with spaces gives its words in lower case, and any other string is one token in lower case. A whole number is
    one token, and an array of strings gives each as it is. Null has a bucket of its own, after the others.
    """

    buckets: int = DEFAULT_HASH_BUCKETS
    holds_text: bool = True
    holds_lists: bool = False
    used: np.ndarray | None = None
    tokens_in_a_row: float = 1.0

    kind = "hashed"

    @property
    def rank(self) -> int:
        return int(self.holds_lists)

    def accepts(self, kind: pa.DataType) -> bool:
        if vectors.is_list(kind):  # pandas gives no type to lists that are all empty.
            return self.holds_text and (is_word_list(kind) or pa.types.is_null(kind.value_type))
        return is_text(kind) if self.holds_text else vectors.is_number(kind)

    def read(self, array: pa.Array) -> sparse.csr_array:
        rows, tokens = self._tokens(array)
        encoded = pc.dictionary_encode(tokens)
        hashes = np.fromiter(map(zlib.crc32, encoded.dictionary.cast(pa.large_binary()).to_pylist()), np.int64)
        nulls = np.flatnonzero(array.is_null(nan_is_null=True))
        rows = np.concatenate([rows, nulls]).astype(np.int32)
        buckets = np.concatenate([hashes[encoded.indices] % self.buckets, np.full(len(nulls), self.buckets)])
        counts = np.ones(len(rows), np.float32), (rows, buckets.astype(np.int32))
        return sparse.csr_array(counts, shape=(len(array), self.buckets + 1))

    def _tokens(self, array: pa.Array) -> tuple[np.ndarray, pa.Array]:
        """Each token, and the row that it is from."""
        if vectors.is_list(array.type):
            lists = array.cast(pa.list_(pa.string()))
        elif is_text(array.type):
            text = pc.utf8_lower(pc.utf8_trim_whitespace(array))
            words = pc.replace_substring_regex(text, r"[^\pL\pN\pM]+", " ")
            lists = pc.utf8_split_whitespace(
                pc.if_else(pc.match_substring_regex(text, r"\s"), words, pc.utf8_trim(text, _PUNCTUATION))
            )
        else:
            try:
                numbers = comparable(array, pa.int64())
            except pa.ArrowException:
                raise self._wrong_type(array.type) from None
            return np.flatnonzero(numbers.is_valid()), numbers.drop_null().cast(pa.string())
        lengths, tokens = pc.list_value_length(lists).fill_null(0).to_numpy(), lists.flatten()
        kept = pc.not_equal(tokens, "").fill_null(False)
        return np.repeat(np.arange(len(lists)), lengths)[kept.to_numpy(zero_copy_only=False)], tokens.filter(kept)

    def summarize(self, values: sparse.csr_array) -> _HashSummary:
        return _HashSummary(self._used(values), values.nnz, int((values.indices == self.buckets).sum()))

    def _used(self, values: sparse.csr_array) -> np.ndarray:
        return np.unique(values.indices)

    def fit(self, summary: _HashSummary, rows: int, normalizer: Normalizer) -> tuple[Feature, None]:
        used = summary.used if len(summary.used) else np.array([self.buckets], np.int32)
        return replace(self, used=used, missing=summary.missing, tokens_in_a_row=summary.entries / rows), None

    def entries(self, values: sparse.csr_array) -> sparse.coo_array:
        assert self.used is not None
        entries = values.tocoo()
        places = np.minimum(np.searchsorted(self.used, entries.col), self.width - 1).astype(np.int32)
        seen = self.used[places] == entries.col
        return sparse.coo_array((entries.data[seen], (entries.row[seen], places[seen])), (values.shape[0], self.width))

    @property
    def width(self) -> int:
        assert self.used is not None
        return len(self.used)

    @property
    def values_in_a_row(self) -> float:
        return self.tokens_in_a_row

    def names(self) -> list[str]:
        assert self.used is not None
        return [f"{self.column} is null" if at == self.buckets else f"{self.column}#{at}" for at in self.used.tolist()]

    def treatment(self) -> str:
        return f"token counts hashed into {self.buckets:,} buckets, of which training used {self.width:,}"
