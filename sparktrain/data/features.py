"""How one column becomes features: the interface, and the kinds of column that hold numbers."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from sparktrain.data import vectors
from sparktrain.data.dataset import Matrix
from sparktrain.data.limits import MAX_WIDTH
from sparktrain.data.normalize import Normalizer
from sparktrain.data.summaries import Moments
from sparktrain.errors import DataError
from sparktrain.plain import storable

FEWEST_ROWS_OF_AN_ID = 20


def is_worth_sparse(width: int, values_in_a_row: float) -> bool:
    """Narrow or well-filled rows train faster dense. How they were stored plays no part."""
    return width >= 256 and values_in_a_row <= width / 10


@dataclass(frozen=True, kw_only=True, eq=False)
class Feature(ABC):
    """One column's encoding. ``read`` and ``summarize`` see the training rows, and ``fit`` gives the finished copy.

    A column yields ``numbers``, which are normalized together with the other columns', and then ``entries``, which
    are mostly zero and are used as they are.
    """

    column: str
    missing: int = 0  # Nulls among the training rows.
    looks_like_id: bool = False

    kind: ClassVar[str]
    most_width: ClassVar[int] = MAX_WIDTH

    @abstractmethod
    def accepts(self, kind: pa.DataType) -> bool:
        """Whether values of that type can be read, which need not be the very type that training had."""

    @property
    def rank(self) -> int:
        """How many levels of lists one row's value has."""
        return 0

    def require_type(self, kind: pa.DataType) -> None:
        if not (self.accepts(kind) or pa.types.is_null(kind)):
            raise self._wrong_type(kind)

    @abstractmethod
    def read(self, array: pa.Array) -> Any:
        """Check the values and give them a compact form: an Arrow array or a matrix."""

    @abstractmethod
    def summarize(self, values: Any) -> Any: ...

    def merge(self, one: Any, other: Any) -> Any:
        return one.merge(other)

    @abstractmethod
    def fit(self, summary: Any, rows: int, normalizer: Normalizer) -> tuple[Feature, Moments | None]:
        """The fitted feature, and the statistics of its ``numbers``."""

    def numbers(self, values: Any) -> np.ndarray | None:
        return None

    def entries(self, values: Any) -> sparse.coo_array | None:
        return None

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    def values_in_a_row(self) -> float:
        """About how many of a row's features are not zero."""
        return self.width

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def treatment(self) -> str:
        """What is done with the column, in words."""

    def _wrong_type(self, kind: pa.DataType) -> DataError:
        return DataError(
            f"Column {self.column!r} is {kind} here, which does not match the {self.kind} column of the training rows. "
            "Convert it to the type that it had in training."
        )


def one_hot(codes: np.ndarray, width: int) -> sparse.coo_array:
    """A 1 in each row at its code; nothing for a negative code."""
    rows = np.flatnonzero(codes >= 0).astype(np.int32)
    return sparse.coo_array((np.ones(len(rows), np.float32), (rows, codes[rows])), shape=(len(codes), width))


@dataclass(frozen=True, eq=False)
class _ScalarSummary:
    moments: Moments
    distinct: bool  # Whole numbers, with no repeat in any batch's sample.
    rising: bool

    def merge(self, other: _ScalarSummary) -> _ScalarSummary:
        moments = self.moments.merge(other.moments)
        return _ScalarSummary(moments, self.distinct and other.distinct, self.rising and other.rising)


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class NumberFeature(Feature):
    """A number, decimal or boolean. Null or NaN becomes the training mean and, if training had any, sets a flag."""

    fill: np.ndarray | None = None

    kind = "number"

    def accepts(self, kind: pa.DataType) -> bool:
        return vectors.is_number(kind)

    def read(self, array: pa.Array) -> pa.Array:
        if pa.types.is_floating(array.type) and (np.abs(vectors.to_float64(array)) > np.finfo(np.float32).max).any():
            raise DataError(
                f"Column {self.column!r} has an infinite value, or one too large for float32. "
                "Replace it with a number or a null, or filter out its row."
            )
        return array

    def _measures(self, values: pa.Array) -> np.ndarray:
        """float64, with NaN in the rows that have no value."""
        return vectors.to_float64(values)[:, None]

    def summarize(self, values: pa.Array) -> _ScalarSummary:
        distinct = rising = False
        if pa.types.is_integer(values.type) and not values.null_count:
            sample = values[:2000].to_numpy()
            distinct, rising = len(np.unique(sample)) == len(sample), bool((sample[1:] > sample[:-1]).all())
        return _ScalarSummary(Moments.of(self._measures(values)), distinct, rising)

    def fit(self, summary: _ScalarSummary, rows: int, normalizer: Normalizer) -> tuple[Feature, Moments]:
        moments = summary.moments
        named_so = re.search(r"(?i:(^|[\W_])(id|key|index))$|[a-z]I[dD]$", self.column) is not None
        is_id = summary.distinct and rows >= FEWEST_ROWS_OF_AN_ID and moments.range[0] >= rows - 1
        is_id = is_id and (summary.rising or named_so or moments.range[0] < 2 * rows)
        return replace(
            self, fill=moments.mean, missing=rows - int(moments.count[0]), looks_like_id=bool(is_id)
        ), moments

    def numbers(self, values: pa.Array) -> np.ndarray:
        assert self.fill is not None
        measures = self._measures(values)
        return np.where(np.isnan(measures), self.fill, measures)

    def entries(self, values: pa.Array) -> sparse.coo_array | None:
        if not self.missing:
            return None
        return one_hot(pc.is_null(values, nan_is_null=True).to_numpy(zero_copy_only=False).astype(np.int32) - 1, 1)

    @property
    def width(self) -> int:
        return len(self.names())

    def names(self) -> list[str]:
        return [self.column, f"{self.column} is null"] if self.missing else [self.column]

    def treatment(self) -> str:
        assert self.fill is not None
        return f"a number; a null becomes the mean, {self.fill[0]:.6g}" + (", and is flagged" if self.missing else "")


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class VectorFeature(Feature):
    """An array of numbers or a Spark Vector. A wide one that is mostly zeros stays sparse: scaled, never shifted."""

    size: int | None = None
    is_sparse: bool = False
    density: float = 1.0
    divisors: np.ndarray | None = None

    kind = "vector"
    rank = 1

    def accepts(self, kind: pa.DataType) -> bool:
        return vectors.is_vector(kind)

    def read(self, array: pa.Array) -> Matrix:
        return vectors.read_vectors(self.column, array, self.size, most=self.most_width)

    def summarize(self, values: Matrix) -> Moments:
        return Moments.of(values)

    def merge(self, one: Moments, other: Moments) -> Moments:
        if len(one) != len(other):
            raise vectors.unequal_widths(self.column, len(one), len(other))
        return one.merge(other)

    def fit(self, summary: Moments, rows: int, normalizer: Normalizer) -> tuple[Feature, Moments | None]:
        size, filled = len(summary), float(summary.nonzero.sum()) / rows
        fitted = replace(self, size=size, density=filled / size, is_sparse=is_worth_sparse(size, filled))
        if not fitted.is_sparse:
            return fitted, summary
        divisors = normalizer.sparse_divisors(self.column, summary)
        return replace(fitted, divisors=None if divisors is None else divisors.astype(np.float32)), None

    def numbers(self, values: Matrix) -> np.ndarray | None:
        if self.is_sparse:
            return None
        return self._widened(values) if isinstance(values, np.ndarray) else self._widened(values).toarray()

    def entries(self, values: Matrix) -> sparse.coo_array | None:
        if not self.is_sparse:
            return None
        entries = sparse.coo_array(self._widened(values))
        if self.divisors is not None:
            entries.data = entries.data / self.divisors[entries.col]
        return entries

    def _widened(self, values: Matrix) -> Matrix:
        """Validation rows are read before the training width is known, so their width is checked here."""
        if values.shape[1] == self.width:
            return values
        if isinstance(values, np.ndarray) or values.shape[1] > self.width:
            raise vectors.wrong_width(self.column, values.shape[1], self.width)
        return sparse.csr_array((values.data, values.indices, values.indptr), shape=(values.shape[0], self.width))

    @property
    def width(self) -> int:
        assert self.size is not None
        return self.size

    @property
    def values_in_a_row(self) -> float:
        return self.width * self.density if self.is_sparse else self.width

    def names(self) -> list[str]:
        return [f"{self.column}[{index}]" for index in range(self.width)]

    def treatment(self) -> str:
        if not self.is_sparse:
            return f"a dense vector of {self.width:,} numbers"
        scaled = "" if self.divisors is None else ", scaled but not centred"
        return f"a sparse vector of {self.width:,} numbers{scaled}"
