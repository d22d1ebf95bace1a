"""``Column``: how one raw column becomes features."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from sparktrain.data.batch import Span
from sparktrain.data.columns.outliers import Outliers
from sparktrain.data.columns.ports import GraphInput
from sparktrain.data.limits import MAX_WIDTH
from sparktrain.data.normalize import Normalizer
from sparktrain.data.statistics import Moments
from sparktrain.data.symbolic import Array
from sparktrain.data.values import depth_of, to_arrow
from sparktrain.errors import Advice, DataError

V = TypeVar("V")  # A column's values, as ``read`` gives them.
S = TypeVar("S")  # Its summary of some training rows.
FEWEST_ROWS_OF_AN_ID = 20
# How many rows Spark may hold as one batch. Small batches cost time, but a vector or a text may take a megabyte.
FEW_ROWS, MANY_ROWS = 128, 4096
OUT_OF_FEATURES = Advice("out of features", "out with --drop")
PLAIN_NUMBERS = {float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_}
LARGEST_PLAIN = 2.0**62  # A float32 and an int64 both hold it.


class IdNeeds(NamedTuple):
    """How a model takes ids."""

    min_count: int  # An id in fewer training rows shares the unknown row.
    most_flags: int = 0  # A column with no more values than this is one of categories.
    is_pair: bool = False  # It takes two columns of single ids, and no others.


class Choice(NamedTuple):
    """What is known of a column before any row is read, from which its kind is chosen."""

    name: str
    type: pa.DataType
    time_zone: str = "UTC"  # The session's.
    is_categorical: bool = False  # The user said so.
    buckets: int | None = None  # The user asked to have it hashed into so many.
    ids: IdNeeds | None = None  # Without them, the model takes no ids.
    is_keyed: bool = False  # The weights are on a parameter server, and so may be very many.
    token_weight: float = 0.0  # Of a word of free text, beside a category's 1. At 0, no column is read as text.
    collation: str | None = None  # Spark's name for how its strings compare, unless they do by their bytes.


@dataclass(slots=True)
class Field:
    """One column's part of a batch, before it is normalized. It has the parts that the column's ``span`` names.

    For a single row, a lone number and a code are Python's own.
    """

    numbers: Array = None  # Of the shape (rows,) if the column ``is_scalar``, and else (rows, numbers). NaN is null.
    code: Array = None
    bag: Any = None
    ids: Any = None


class Indicator(NamedTuple):
    """A flag that is set where one of a column's numbers lies in a range. Null counts as infinity."""

    number: int
    low: float
    high: float


class NotOneValueError(ValueError):
    """What was given as one row's value is not such a value."""


def is_worth_sparse(width: int, values_in_a_row: float) -> bool:
    """Narrow or well-filled rows train faster dense. How they were stored plays no part."""
    return width >= 256 and values_in_a_row <= width / 10


@dataclass(frozen=True, kw_only=True, eq=False)
class Column(ABC, Generic[V, S]):
    """One column's encoding, with all its readers.

    The training rows pass through ``read``, ``summarize`` and ``merge``, and ``fit`` then gives the finished copy. That
    turns values into a ``Field``: a table's with ``field``, one row's with ``read_one``, and a graph's with
    ``graph_input``.
    """

    column: str
    missing: int = 0  # Nulls among the training rows.
    looks_like_id: bool = False

    kind: ClassVar[str]
    most_width: ClassVar[int] = MAX_WIDTH
    rows_in_a_batch: ClassVar[int] = FEW_ROWS
    is_scalar: ClassVar[bool] = False  # Its field has one number for each row.
    is_left_out: ClassVar[bool] = False  # It has no effect, and a prediction does not need it.

    @classmethod
    def chosen(cls, choice: Choice) -> Column | None:
        """An unfitted column of this kind, or ``None`` if this kind is not for that column."""
        return None

    @abstractmethod
    def accepts(self, kind: pa.DataType) -> bool:
        """Whether values of that type can be read, which need not be the very type that training had."""

    @property
    def rank(self) -> int:
        """How many levels of lists one row's value has."""
        return 0

    @property
    def length(self) -> int:
        """How many of a bare matrix's columns make up one value, if that is a vector. Otherwise it is 0."""
        return 0

    @property
    def example(self) -> Any:
        """A made-up value of one row."""
        return 0

    @property
    def may_be_empty(self) -> bool:
        """Whether an empty list is a value of one row."""
        return False

    def require_type(self, kind: pa.DataType) -> None:
        if not (self.accepts(kind) or pa.types.is_null(kind)):
            raise self._wrong_type(kind)

    def checked(self, array: pa.Array) -> V:
        """``read``, for an array of any type."""
        if array.null_count == len(array) and not self.accepts(array.type):
            array = pa.nulls(len(array))  # pandas calls a column of nothing but gaps a float column.
        self.require_type(array.type)
        return self.read(array)

    @abstractmethod
    def read(self, array: pa.Array) -> V:
        """Check the values and give them a compact form: an Arrow array or a matrix."""

    @abstractmethod
    def summarize(self, values: V) -> S: ...

    def summarize_weighted(self, values: V, weights: np.ndarray | None) -> S:
        """``summarize``, for a column whose summary depends on the rows' weights."""
        return self.summarize(values)

    @abstractmethod
    def merge(self, one: S, other: S) -> S: ...

    @abstractmethod
    def fit(self, summary: S, rows: int, normalizer: Normalizer) -> tuple[Column, Moments | None]:
        """The fitted column, and the statistics of its numbers."""

    def is_row_id(self, summary: S, rows: int) -> bool:
        """Whether those rows show that the column only numbers or names them."""
        return False

    def with_outliers(self, outliers: Outliers) -> Column:
        """Before ``fit``: a column of numbers is to treat its far values so."""
        return self

    def allowing(self, far: float) -> Column:
        """Before ``fit``: no value within that many standard deviations is to be taken for an outlier."""
        return self

    def refit(self, summary: S, rows: int, *, gains_flags: bool) -> tuple[Column, Moments | None]:
        """``fit`` for a warm start, whose rows add to those of the earlier fits."""
        return self.grown(summary) if gains_flags else self, None

    def grown(self, summary: S) -> Column:
        """The fitted column with further features, after its own, for the new values among those rows."""
        return self

    def waiting_rows(self, values: V) -> np.ndarray | None:
        """For a warm start: the rows whose value would get a feature of its own if a second row had it."""
        return None

    def unseen_rows(self, values: V) -> np.ndarray | None:
        """Mark the rows whose value training taught nothing about, if a row has one value."""
        return None

    def stable(self, array: pa.Array, values: V) -> Any:
        """What stands for the raw values in a row's hash, which must be the same before and after ``fit``."""
        return values

    def tensor(self, values: V) -> Any:
        """What a module gets of a column that is an input of its own."""
        raise NotImplementedError

    def field(self, values: V) -> Field:
        raise NotImplementedError

    def read_one(self, value: object) -> Field:
        """The field of one row's value. A kind overrides this to spare plain values the cost of Arrow's calls."""
        return self.read_as_a_table(value)

    def read_as_a_table(self, value: object) -> Field:
        if depth_of(value) > self.rank:
            raise NotOneValueError
        field = self.field(self.checked(to_arrow(self.column, [value])))
        numbers = field.numbers.item() if self.is_scalar else field.numbers
        return replace(field, numbers=numbers, code=None if field.code is None else field.code.item())

    def graph_input(self) -> GraphInput:
        raise ValueError(f"Column {self.column!r} is of the kind {self.kind!r}, which has no form in ONNX.")

    @property
    def span(self) -> Span:
        """Its features. Its own code comes before one for each of its ``indicators``."""
        return Span()

    @property
    def width(self) -> int:
        return self.span.width

    @property
    def indicators(self) -> Sequence[Indicator]:
        return ()

    @property
    def values_in_a_row(self) -> float:
        """About how many of a row's features are not zero."""
        return self.width

    @property
    def flags_seen(self) -> int:
        """How many of its flags some training row set."""
        return 0

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def treatment(self) -> str:
        """What is done with the column, in words."""

    def __getstate__(self) -> dict[str, object]:
        """Leave out what was cached for single rows."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _wrong_type(self, kind: pa.DataType) -> DataError:
        return DataError(
            f"Column {self.column!r} is {kind} here, which does not match the {self.kind} column of the training rows. "
            "Convert it to the type that it had in training."
        )
