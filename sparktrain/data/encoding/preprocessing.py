"""Raw columns that the user's own function turns into a module's named inputs."""

from __future__ import annotations

import hashlib
import inspect
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain.data.dataset import MultiDataSet
from sparktrain.data.encoding.features.raw import RawFeature
from sparktrain.data.encoding.features.tensors import Padded, Sequences, TensorFeature
from sparktrain.data.encoding.inputs import Input
from sparktrain.errors import DataError
from sparktrain.serialization import NOT_STORED, storable

Preprocess = Callable[..., Any]
Arrays = dict[str, np.ndarray | Sequences]
ROWS_IN_A_CALL = 256
PACKED = "raw rows"  # The one input of rows that wait in a shard to be augmented.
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
        function: It is code, and so is saved with the module.
    """

    features: Sequence[RawFeature]
    arrays: Mapping[str, TensorFeature] = field(default_factory=dict)
    augments: bool = False
    function: Any = field(default=None, metadata=NOT_STORED)

    @property
    def inputs(self) -> dict[str, Input]:
        """The arrays, as if each were a column."""
        return {name: Input(features=[each], normalizer=self.normalizer) for name, each in self.arrays.items()}

    def summarize(self, columns: list[Any], weights: np.ndarray | None = None) -> tuple[int, list[object]]:
        return super().summarize(columns[: len(self.features)])

    def tried_on(self, columns: list[pa.Array]) -> Preprocessed:
        """The fitted input."""
        arrays = self._arrays(columns)
        if not _are_equal(arrays, self._arrays(columns)):
            raise DataError(
                "preprocess gives other arrays each time for the same rows, so predictions would be random. To "
                "augment, give it a parameter named random. Draw from that, and do not augment when it is None."
            )
        tensors = {}
        for name, each in arrays.items():
            is_ragged = isinstance(each, Sequences)
            values = each.values if isinstance(each, Sequences) else each
            tensor = TensorFeature(column=name, dtype=values.dtype.name, depth=values.ndim - 1 + is_ragged)
            tensors[name] = tensor.fit(tensor.summarize(each), 0)[0]
        return replace(self, arrays=tensors)

    def encoded(self, columns: list[pa.Array]) -> list[np.ndarray | Padded]:
        return self._tensors(self._arrays(columns))

    def packed(self, columns: list[pa.Array]) -> Padded:
        """Each row as bytes. The function runs on them too, so that a bad row fails before the first round."""
        self.encoded(columns)
        rows = self.pickled(columns)
        return Sequences.of(np.frombuffer(b"".join(rows), np.uint8), np.array([len(each) for each in rows])).padded()

    def pickled(self, columns: list[pa.Array]) -> list[bytes]:
        return [pickle.dumps(row, 4) for row in zip(*self._values(columns).values(), strict=True)]

    def augmented(self, minibatch: MultiDataSet, random: np.random.Generator) -> MultiDataSet:
        by_column = zip(*(pickle.loads(row.tobytes()) for row in minibatch.features[PACKED]), strict=True)
        values = {each.column: each.joined(own) for each, own in zip(self.features, by_column, strict=True)}
        features, masks = named(list(self.arrays), self._tensors(self._called(values, random)))
        return replace(minibatch, features=features, features_masks=masks)

    def _values(self, columns: list[pa.Array]) -> dict[str, Any]:
        return {each.column: each.values(array) for each, array in zip(self.features, columns, strict=False)}

    def _arrays(self, columns: list[pa.Array]) -> Arrays:
        with _one_at_a_time:
            return self._called(self._values(columns), None, *columns[len(self.features) :])

    def _called(self, values: dict[str, Any], random: np.random.Generator | None, names: pa.Array = None) -> Arrays:
        rows, options = len(next(iter(values.values()))), {"random": random} if self.augments else {}
        try:
            returned = self.function(dict(values), **options)
        except Exception as error:
            raise self._failure(error, values, options, names) from error
        arrays = returned if isinstance(returned, Mapping) else {"features": returned}
        if not arrays or isinstance(returned, tuple | None):
            raise DataError(f"preprocess returned {returned!r:.80}. Have it return a dict of arrays, or one array.")
        return {str(name): _as_rows(name, each, rows) for name, each in arrays.items()}

    def _failure(self, error: Exception, values: dict[str, Any], options: dict[str, Any], names: Any) -> DataError:
        """It finds the first row that fails alone."""
        rows, failures = len(next(iter(values.values()))), {}
        for row in range(rows):
            try:
                self.function({name: each[row : row + 1] for name, each in values.items()}, **options)
            except Exception as own:
                failures[row] = own
        if not failures:
            cause = f"preprocess failed on {rows} rows together, though on none alone, with {_said(error)}."
            return DataError(f"{cause} If their arrays differ in length, return a list with an array for each row.")
        row, error = next(iter(failures.items()))
        shown = [] if names is None else [f"path={names[row].as_py()!r}"]
        shown += [_shown(name, each[row]) for name, each in values.items()]
        remedy = "Mend or filter out that row, or handle it in the function."
        if len(failures) == rows > 1:
            remedy = f"So did all {rows} rows that it was given, as a dict of the columns {list(values)}. Check it."
        return DataError(f"preprocess failed on the row with {', '.join(shown)}: {_said(error)}. {remedy}")

    def _tensors(self, arrays: Arrays) -> list[np.ndarray | Padded]:
        if arrays.keys() != self.arrays.keys():
            raise DataError(f"preprocess gave the arrays {list(arrays)}, but in training {list(self.arrays)}.")
        return [_like(tensor, arrays[name]) for name, tensor in self.arrays.items()]


def named(names: Sequence[str], encoded: Sequence[Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The arrays by name, and the masks of those that are padded."""
    pairs = list(zip(names, encoded, strict=True))
    arrays = {name: each.values if isinstance(each, Padded) else each for name, each in pairs}
    return arrays, {name: each.mask for name, each in pairs if isinstance(each, Padded)}


def _as_rows(name: str, given: Any, rows: int) -> np.ndarray | Sequences:
    """A list of arrays may differ in length. So may a matrix of tokens, which was padded for these rows alone."""
    try:
        lengths = None
        if isinstance(given, list | tuple) and len(given) and np.ndim(given[0]):
            parts = [np.asarray(each) for each in given]
            lengths = np.array([len(each) for each in parts])
            values = np.concatenate([each for each in parts if len(each)] or [np.zeros(0, np.int64)])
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


def _like(tensor: TensorFeature, given: np.ndarray | Sequences) -> np.ndarray | Padded:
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


def _are_equal(one: Arrays, other: Arrays) -> bool:
    flat = ([each.values if isinstance(each, Sequences) else each for each in own.values()] for own in (one, other))
    return all(map(np.array_equal, *flat))


def _shown(name: str, value: object) -> str:
    """Bytes are known by a digest that Spark can compute too."""
    if isinstance(value, bytes):
        return f"md5({name})={hashlib.md5(value, usedforsecurity=False).hexdigest()!r} ({len(value):,} bytes)"
    return f"{name}={value.tolist() if isinstance(value, np.ndarray | np.generic) else value!r:.200}"


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}".rstrip(".")
