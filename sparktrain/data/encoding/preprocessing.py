"""Raw columns that the user's own function turns into a module's named inputs."""

from __future__ import annotations

import hashlib
import inspect
import pickle
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain.data.columns.raw import RawColumn
from sparktrain.data.columns.tensors import Padded, Sequences, TensorColumn
from sparktrain.data.dataset import MultiDataSet
from sparktrain.data.encoding.inputs import Input, InputSummary
from sparktrain.errors import DataError
from sparktrain.serialization import NOT_STORED, storable

Preprocess = Callable[..., Any]
Arrays = dict[str, np.ndarray | Sequences]
ROWS_IN_A_CALL = 256
_MOST_SUSPECTS = 8
PACKED = "raw rows"  # The input of rows that wait in a shard to be augmented.
RAW = "preprocess"  # The key of the function's columns, where ``features`` is a dict.
_one_at_a_time = threading.RLock()  # Tokenizers fail when threads share them.


def augments(function: Preprocess) -> bool:
    try:
        return "random" in inspect.signature(getattr(function, "forward", function)).parameters
    except ValueError:  # A compiled function may have no signature.
        return False


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Preprocessed(Input):
    """Rows stay raw until they are encoded. They may come with one more column, which names them in errors.

    Attributes:
        arrays: What the function gives, as two training rows showed.
        unpads: If the function pads the rows of a call to one length, it is called for each row alone.
        function: It is code, and so is saved with the module.
    """

    features: Sequence[RawColumn]
    arrays: Mapping[str, TensorColumn] = field(default_factory=dict)
    augments: bool = False
    unpads: bool = False
    function: Any = field(default=None, metadata=NOT_STORED)

    @property
    def inputs(self) -> dict[str, Input]:
        """The arrays, as if each were a column."""
        return {name: Input(features=[tensor], normalizer=self.normalizer) for name, tensor in self.arrays.items()}

    def summarize(self, columns: list[Any], weights: np.ndarray | None = None) -> InputSummary:
        return super().summarize(columns[: len(self.features)])

    def tried_on(self, columns: list[pa.Array], taken: Collection[str]) -> Preprocessed:
        """The fitted input. The other inputs have the ``taken`` names."""
        arrays = self._arrays(columns)
        for name in (name for name in arrays if name in taken):
            raise DataError(f"preprocess gives an array {name!r}, and features has that key too. Rename one of them.")
        if not _are_equal(arrays, self._arrays(columns)):
            raise DataError(
                "preprocess gives other arrays each time for the same rows, so predictions would be random. To "
                "augment, give it a parameter named random. Draw from that, and do not augment when it is None."
            )
        alone = self._arrays([column[:1] for column in columns])
        for name in (name for name in arrays if not _start_alike(alone.get(name), arrays[name])):
            raise DataError(
                f"preprocess gives a row other values of {name!r} alone than beside another row, so its prediction "
                "would depend on its neighbours. Compute each row's arrays from that row, with any statistics fixed "
                "before the fit."
            )
        tensors = {}
        for name, rows in arrays.items():
            is_ragged = isinstance(rows, Sequences)
            values = rows.values if isinstance(rows, Sequences) else rows
            tensor = TensorColumn(column=name, dtype=values.dtype.name, depth=values.ndim - 1 + is_ragged)
            tensors[name] = tensor.fit(tensor.summarize(rows), 0)[0]
        return replace(self, arrays=tensors)

    def encoded(self, columns: list[pa.Array]) -> list[np.ndarray | Sequences]:
        return self._tensors(self._arrays(columns))

    def packed(self, columns: list[pa.Array]) -> Sequences:
        """Each row as bytes. The function runs on them too, so that a bad row fails before the first round."""
        self.encoded(columns)
        rows = self.pickled(columns)
        return Sequences.of(np.frombuffer(b"".join(rows), np.uint8), np.array([len(row) for row in rows]))

    def pickled(self, columns: list[pa.Array]) -> list[bytes]:
        return [pickle.dumps(row, 4) for row in zip(*self._values(columns).values(), strict=True)]

    def augmented(self, minibatch: MultiDataSet, random: np.random.Generator) -> MultiDataSet:
        by_column = zip(*(pickle.loads(row.tobytes()) for row in minibatch.features[PACKED]), strict=True)
        values = {column.column: column.joined(own) for column, own in zip(self.features, by_column, strict=True)}
        features, masks = named(list(self.arrays), self._tensors(self._called(values, random)))
        features, masks = (
            own | {name: array for name, array in others.items() if name != PACKED}
            for own, others in ((features, minibatch.features), (masks, minibatch.features_masks))
        )
        return replace(minibatch, features=features, features_masks=masks)

    def _values(self, columns: list[pa.Array]) -> dict[str, Any]:
        return {column.column: column.values(array) for column, array in zip(self.features, columns, strict=False)}

    def _arrays(self, columns: list[pa.Array]) -> Arrays:
        with _one_at_a_time:
            return self._called(self._values(columns), None, *columns[len(self.features) :])

    def _called(self, values: dict[str, Any], random: np.random.Generator | None, names: pa.Array = None) -> Arrays:
        """Where the rows come equally long, a few of them alone show whether the function padded them."""

        def alone(row: int) -> Arrays:
            own = {name: column[row : row + 1] for name, column in values.items()}
            return self._call(own, random, None if names is None else names[row : row + 1])

        arrays = self._call(values, random, names)
        if self.unpads and any(alone(row)[name].shape[1] != arrays[name].shape[1] for name, row in _suspects(arrays)):
            parts = [alone(row) for row in range(len(next(iter(arrays.values()))))]
            return {name: _one_after_another([part[name] for part in parts]) for name in arrays}
        return arrays

    def _call(self, values: dict[str, Any], random: np.random.Generator | None, names: pa.Array) -> Arrays:
        rows, options = len(next(iter(values.values()))), {"random": random} if self.augments else {}
        try:
            returned = self.function(dict(values), **options)
        except Exception as error:
            raise self._failure(error, values, options, names) from error
        arrays = returned if isinstance(returned, Mapping) else {"features": returned}
        if not arrays or isinstance(returned, tuple | None):
            raise DataError(f"preprocess returned {returned!r:.80}. Have it return a dict of arrays, or one array.")
        return {str(name): _as_rows(name, given, rows) for name, given in arrays.items()}

    def _failure(self, error: Exception, values: dict[str, Any], options: dict[str, Any], names: Any) -> DataError:
        """It finds the first row that fails alone."""
        rows, failures = len(next(iter(values.values()))), {}
        for row in range(rows):
            try:
                self.function({name: column[row : row + 1] for name, column in values.items()}, **options)
            except Exception as own:
                failures[row] = own
        if not failures:
            cause = f"preprocess failed on {rows} rows together, though on none alone, with {_said(error)}."
            return DataError(f"{cause} If their arrays differ in length, return a list with an array for each row.")
        row, error = next(iter(failures.items()))
        shown = [] if names is None else [f"path={names[row].as_py()!r}"]
        shown += [_shown(name, column[row]) for name, column in values.items()]
        remedy = "Mend or filter out that row, or handle it in the function."
        if len(failures) == rows > 1:
            remedy = f"So did all {rows} rows that it was given, as a dict of the columns {list(values)}. Check it."
        return DataError(f"preprocess failed on the row with {', '.join(shown)}: {_said(error)}. {remedy}")

    def _tensors(self, arrays: Arrays) -> list[np.ndarray | Sequences]:
        if arrays.keys() != self.arrays.keys():
            raise DataError(f"preprocess gave the arrays {list(arrays)}, but in training {list(self.arrays)}.")
        return [_like(tensor, arrays[name]) for name, tensor in self.arrays.items()]


def named(names: Sequence[str], encoded: Sequence[Any], *, pads: bool = True) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays by name, and the masks of those whose rows differ in length.

    Without ``pads``, those rows and their masks stay ``Sequences``, so that one long row lengthens no other.
    """

    def masked(rows: Sequences) -> Padded:
        return rows.padded() if pads else Padded(rows, replace(rows, values=np.ones(len(rows.values), bool)))

    encoded = [masked(array) if isinstance(array, Sequences) else array for array in encoded]
    pairs = list(zip(names, encoded, strict=True))
    arrays = {name: array.values if isinstance(array, Padded) else array for name, array in pairs}
    return arrays, {name: array.mask for name, array in pairs if isinstance(array, Padded)}


def _as_rows(name: str, given: Any, rows: int) -> np.ndarray | Sequences:
    """A list of arrays may differ in length. So may a matrix of tokens, which was padded for these rows alone."""
    try:
        lengths = None
        if isinstance(given, list | tuple) and len(given) and np.ndim(given[0]):
            parts = [np.asarray(part) for part in given]
            lengths = np.array([len(part) for part in parts])
            values = np.concatenate([part for part in parts if len(part)] or [np.zeros(0, np.int64)])
        elif (values := np.asarray(given)).ndim == 2 and values.dtype.kind in "ib":
            lengths, values = np.full(len(values), values.shape[1]), values.ravel()
        found = len(values if lengths is None else lengths)
    except (TypeError, ValueError) as error:
        raise DataError(f"preprocess gave {name!r} rows that do not make one array: {_said(error)}.") from None
    if values.dtype.kind not in "biuf":
        raise DataError(f"preprocess gave {name!r} as {values.dtype}, but a module takes numbers. Convert or omit it.")
    if found != rows:
        raise DataError(f"preprocess gave {name!r} {found} rows for {rows}. Return one for each row, in their order.")
    values = values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise DataError(f"preprocess gave {name!r} a NaN or an infinite value. Have it fill in nulls and such values.")
    return values if lengths is None else Sequences.of(values, lengths)


def _like(tensor: TensorColumn, given: np.ndarray | Sequences) -> np.ndarray | Sequences:
    values = given.values if isinstance(given, Sequences) else given
    if not np.can_cast(values.dtype, tensor.dtype, "same_kind"):
        raise DataError(
            f"preprocess gave {tensor.column!r} as {values.dtype}, but before as {tensor.dtype}. Keep to one."
        )
    values = values.astype(tensor.dtype, copy=False)
    if isinstance(given, Sequences) and not len(values):
        values = values.reshape(0, *tensor.shape[1:])
    try:
        return tensor.tensor(replace(given, values=values) if isinstance(given, Sequences) else values)
    except DataError:
        raise DataError(
            f"preprocess gave {tensor.column!r} rows of the shape {tensor.summarize(given).shape}, but before of "
            f"{tuple(tensor.shape)}. Give all one shape or, if only their length differs, return a list of them."
        ) from None


def _suspects(arrays: Arrays) -> Iterator[tuple[str, int]]:
    """Among sequences of one length, rows that look padded: those with the longest runs of each value at either end."""
    for name, rows in arrays.items():
        if isinstance(rows, Sequences) and len(rows) > 1 and len(rows.values) == len(rows) * rows.shape[1]:
            values = rows.values.reshape(*rows.shape[:2], -1)
            for side in (values[:, ::-1], values):
                is_float = side.dtype.kind == "f"
                runs = (side == (0 if is_float else side[:, :1])).all(axis=2).cumprod(axis=1).sum(axis=1)
                by_value = {side[row, 0, 0]: row for row in np.argsort(runs, kind="stable") if runs[row]}
                yield from ((name, row) for row in sorted(by_value.values(), key=runs.item)[-_MOST_SUSPECTS:])
            return


def _one_after_another(parts: list[Any]) -> np.ndarray | Sequences:
    if not isinstance(parts[0], Sequences):
        return np.concatenate(parts)
    values = [part.values for part in parts]
    return Sequences.of(np.concatenate([part for part in values if len(part)] or values), np.array([*map(len, values)]))


def _start_alike(alone: np.ndarray | Sequences | None, together: np.ndarray | Sequences) -> bool:
    """Whether both have the same first row, but for the rounding of products of different shapes."""
    if alone is None:
        return False
    one, other = (rows[np.arange(1)].values if isinstance(rows, Sequences) else rows[0] for rows in (alone, together))
    if one.size != other.size:
        return False
    return np.allclose(one.ravel(), other.ravel(), 0, 1e-2 * np.abs(other).max(initial=0) * (other.dtype.kind == "f"))


def _are_equal(one: Arrays, other: Arrays) -> bool:
    flat = ([rows.values if isinstance(rows, Sequences) else rows for rows in own.values()] for own in (one, other))
    return all(map(np.array_equal, *flat))


def _shown(name: str, value: object) -> str:
    """Bytes are known by a digest that Spark can compute too."""
    if isinstance(value, bytes):
        return f"md5({name})={hashlib.md5(value, usedforsecurity=False).hexdigest()!r} ({len(value):,} bytes)"
    return f"{name}={value.tolist() if isinstance(value, np.ndarray | np.generic) else value!r:.200}"


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}".rstrip(".")
