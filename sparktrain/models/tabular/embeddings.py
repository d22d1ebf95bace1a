"""Turns encoded rows into a vector for each number and for each column of flags or ids."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from sparktrain.data import ids
from sparktrain.data.compact import Array, Compact, Layout, flags_set, ranks, take
from sparktrain.data.dataset import Matrix
from sparktrain.data.indexing import add_rows
from sparktrain.data.vocabulary import UNKNOWN
from sparktrain.models.signature import Column
from sparktrain.models.tabular.architecture import Architecture, embedded_numbers, flag_mask, vectors_of_columns
from sparktrain.optim.rows import RowGradient

Parameters = Mapping[str, np.ndarray]
_HALF_KNOWN = 3  # A flag that so many training rows set is left out half of the time.
_HALF_KNOWN_ID = 10  # The same for an id, whose row learns faster.
_GLITCHES = 0.002  # The share of numbers that training moves to a random knot.


class Entries(NamedTuple):
    """Each adds a multiple of a table's row to one of a minibatch's vectors."""

    vectors: np.ndarray
    rows: np.ndarray
    weights: np.ndarray


class Lookup(NamedTuple):
    numbers: Entries
    flags: Entries
    ids: Mapping[str, Entries]  # By table.
    plain: np.ndarray  # The numbers that are not embedded.


class Embeddings:
    """A number's vector is interpolated between those of the knots around it. A flag's vector is a row of a table.

    The knots' vectors are not the parameters themselves. They are a line through the knots plus a step between each
    two, so that what one row teaches reaches all the values on its side of a step.
    """

    def __init__(self, architecture: Architecture, columns: Sequence[Column]) -> None:
        self._size, embedded = architecture.embedding_size, embedded_numbers(columns)
        self._is_flag = flag_mask(columns)
        self._flags, plain = np.flatnonzero(self._is_flag), np.setdiff1d(np.flatnonzero(~self._is_flag), embedded)
        self._numbers = np.concatenate([embedded, plain])
        self._places = np.empty(len(self._is_flag), np.int64)  # Of each feature, among the flags or the numbers.
        self._places[self._flags] = np.arange(len(self._flags))
        self._places[self._numbers] = np.arange(len(self._numbers))
        of_columns, self._vectors = vectors_of_columns(columns)
        self._vector_of_flag = np.repeat(of_columns, [each.flags for each in columns])
        self._ids = [each.ids for each in columns if each.ids]
        self._vector_of_ids = [vector for vector, each in zip(of_columns, columns, strict=True) if each.ids]
        self._interacting = list(architecture.interacting)
        self._left_out = (_HALF_KNOWN / (_HALF_KNOWN + architecture.counts)).astype(np.float32)
        self.width = (self._vectors + bool(self._interacting)) * self._size + len(plain)

        knots = architecture.knots
        self._basis = _basis(knots.astype(np.float64), architecture.masses, architecture.step_height)
        self._least, self._most = knots[:, 0], knots[:, -1]
        is_own, gaps = np.diff(knots, prepend=-np.inf) > 0, np.diff(knots.astype(np.float64), append=-np.inf)
        self._keys, self._own_places = _ordered_keys(knots.T).T[is_own], np.flatnonzero(is_own)
        self._knots, self._gaps = knots.astype(np.float64).ravel(), np.where(gaps > 0, gaps, 1).ravel()
        self._own_knots = is_own.sum(axis=1)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "number_embeddings": (*self._basis.shape[:2], self._size),
            "flag_embeddings": (len(self._flags), self._size),
        }

    def initialize(self, parameters: Parameters, random: np.random.Generator) -> None:
        numbers, flags = parameters["number_embeddings"], parameters["flag_embeddings"]
        numbers[:, 0] = random.normal(size=numbers[:, 0].shape)
        flags[:] = random.normal(0, 0.3, flags.shape) * (1 - self._left_out[:, None])

    def first_tables(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        tables = {each.column: random.standard_normal((len(each.counts), self._size), np.float32) for each in self._ids}
        for values in tables.values():
            values *= 0.1
        return tables

    def look_up(self, features: Matrix, random: np.random.Generator | None) -> Lookup:
        """In training, a flag or an id is left out by chance, more often if it is rare. So "unknown" is learned."""
        features, entries = ids.split(features, self._ids)
        of_ids = {}
        for each, vector, (rows, keys, values) in zip(self._ids, self._vector_of_ids, entries, strict=True):
            if random is not None:
                is_kept = (
                    random.random(len(keys), np.float32) * (_HALF_KNOWN_ID + each.counts.take(keys)) >= _HALF_KNOWN_ID
                )
                keys = np.where(is_kept, keys, UNKNOWN)
            of_ids[each.column] = Entries(rows * self._vectors + vector, keys.astype(np.int64), values)
        numbers, rows, flags, values = self._parts(features)
        if random is not None:
            is_kept = random.random(len(flags), np.float32) >= self._left_out[flags]
            rows, flags, values = rows[is_kept], flags[is_kept], values[is_kept]
        of_flags = Entries(rows * self._vectors + self._vector_of_flag[flags], flags, values)
        embedded, plain = numbers[:, : len(self._basis)], numbers[:, len(self._basis) :]
        return Lookup(self._between_knots(embedded, random), of_flags, of_ids, plain)

    def forward(self, parameters: Parameters, lookup: Lookup) -> np.ndarray:
        table, rows = self._basis @ parameters["number_embeddings"], len(lookup.plain)
        vectors = np.zeros((rows * self._vectors, self._size), table.dtype)
        for own, each in (
            (table.reshape(-1, self._size), lookup.numbers),
            (parameters["flag_embeddings"], lookup.flags),
            *((parameters[name], each) for name, each in lookup.ids.items()),
        ):
            add_rows(vectors, each.vectors, own, each.rows, each.weights)
        joined = vectors.reshape(rows, self._vectors * self._size)
        if self._interacting:
            self._factors = own = vectors.reshape(rows, self._vectors, self._size)[:, self._interacting]
            joined = np.hstack([joined, self._pairs(own)])
        return np.hstack([joined, lookup.plain]) if lookup.plain.shape[1] else joined

    def _pairs(self, vectors: Array) -> Array:
        return (np.square(vectors.sum(axis=1)) - np.square(vectors).sum(axis=1)) * self._pair_scale

    @property
    def _pair_scale(self) -> float:
        count = len(self._interacting)
        return 2 / (count * (count - 1) / 2) ** 0.5

    def serving_function(self, parameters: Parameters, layout: Layout) -> Callable[[Compact], Array]:
        """``forward`` for compact rows. Each part of a row adds to one of its vectors, as a matrix of 0 and 1 says."""

        def own(places: np.ndarray) -> np.ndarray:
            """Among the numbers or the flags."""
            return self._places[places - sum(len(each.counts) * (places > each.start) for each in self._ids)]

        embedded, plain = np.split(np.argsort(own(layout.numbers)), [len(self._basis)])
        interpolated, table = self._interpolation(parameters), parameters["flag_embeddings"]
        flags, firsts = own(layout.flags), own(layout.codes)
        of_flags, targets = table[flags], [np.arange(len(embedded)), self._vector_of_flag[np.r_[flags, firsts]]]
        of_ids = {each.start: (each.column, at) for each, at in zip(self._ids, self._vector_of_ids, strict=True)}
        wide = []
        for features in layout.wide:
            if features.start in of_ids:
                column, vector = of_ids[features.start]
                wide.append((partial(take, parameters[column]), range(len(features))))
            else:
                first = int(own(np.array(features.start)))
                wide.append((partial(take, table), range(first, first + len(features))))
                vector = self._vector_of_flag[first]
            targets.append(np.array([vector]))
        sums = (np.arange(self._vectors)[:, None] == np.concatenate(targets)).astype(np.float32)

        def forward(rows: Compact) -> Array:
            parts = [interpolated(rows.numbers.take(embedded, axis=1))] if len(embedded) else []
            if rows.flags is not None:
                parts.append(rows.flags[:, :, None] * of_flags)
            if rows.codes is not None:
                keys, weights = flags_set(rows.codes, firsts)
                parts.append(take(table, keys) * weights[:, :, None])
            parts += [each.times(*where)[:, None] for each, where in zip(rows.wide, wide, strict=True)]
            joined = [rows.numbers.take(plain, axis=1)] if len(plain) else []
            if parts:
                vectors = sums @ np.concatenate(parts, axis=1)
                pairs = [self._pairs(vectors[:, self._interacting])] if self._interacting else []
                joined = [vectors.reshape(-1, self._vectors * self._size), *pairs, *joined]
            return np.concatenate(joined, axis=1) if len(joined) > 1 else joined[0]

        return forward

    def _interpolation(self, parameters: Parameters) -> Callable[[Array], Array]:
        table = self._basis @ parameters["number_embeddings"]
        rises = np.diff(table, axis=1, append=table[:, -1:]).reshape(-1, self._size)
        knots, gaps = self._knots.astype(np.float32), self._gaps.astype(np.float32)
        edges, firsts = knots.reshape(table.shape[:2])[:, 1:].copy(), np.arange(len(table)) * table.shape[1]
        at_knots = table.reshape(-1, self._size)

        def interpolated(numbers: Array) -> Array:
            within = np.minimum(np.maximum(numbers, self._least), self._most)
            below = ranks(edges, within) + firsts
            past = (within - take(knots, below)) / take(gaps, below)
            return take(at_knots, below) + take(rises, below) * past[:, :, None]

        return interpolated

    def backward(self, gradients: Parameters, lookup: Lookup, delta: np.ndarray) -> dict[str, RowGradient]:
        """``delta`` is the gradient by what ``forward`` last gave. It returns the row tables' gradients."""
        end = self._vectors * self._size
        of_vectors = np.ascontiguousarray(delta[:, :end]).reshape(-1, self._size)
        if self._interacting:
            partners = (self._factors.sum(axis=1, keepdims=True) - self._factors) * (2 * self._pair_scale)
            by_row = of_vectors.reshape(len(delta), self._vectors, self._size)
            by_row[:, self._interacting] += partners * delta[:, None, end : end + self._size]
        of_table, of_flags = np.zeros_like(gradients["number_embeddings"]), gradients["flag_embeddings"]
        of_flags.fill(0)
        for own, each in ((of_table.reshape(-1, self._size), lookup.numbers), (of_flags, lookup.flags)):
            add_rows(own, each.rows, of_vectors, each.vectors, each.weights)
        np.matmul(self._basis.transpose(0, 2, 1), of_table, out=gradients["number_embeddings"])
        return {
            name: RowGradient.of(each.rows, of_vectors, each.vectors, each.weights)[0]
            for name, each in lookup.ids.items()
        }

    def _parts(self, x: Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The numbers, the embedded ones first. Then the row, the place and the value of each flag that is set."""
        if x.shape[1] != len(self._places):
            raise ValueError(f"The rows have {x.shape[1]} features, but the model takes {len(self._places)}.")
        if isinstance(x, np.ndarray):
            values = x.take(self._flags, axis=1).ravel()
            found = np.flatnonzero(values != 0)
            rows, flags = np.divmod(found, len(self._flags) or 1)
            return x.take(self._numbers, axis=1), rows, flags, values[found]
        x = x.tocsr()
        rows, places = np.repeat(np.arange(x.shape[0]), np.diff(x.indptr)), self._places[x.indices]
        is_flag, numbers = self._is_flag[x.indices], np.zeros((x.shape[0], x.shape[1] - len(self._flags)), x.dtype)
        numbers[rows[~is_flag], places[~is_flag]] = x.data[~is_flag]
        return numbers, rows[is_flag], places[is_flag], x.data[is_flag]

    def _between_knots(self, numbers: np.ndarray, random: np.random.Generator | None) -> Entries:
        """A few glitches in training keep one odd value from making the network sure of a wrong answer."""
        if not numbers.size:
            return Entries(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, numbers.dtype))
        within = np.clip(numbers.astype(np.float32, copy=False), self._least, self._most)
        below = self._own_places[np.searchsorted(self._keys, _ordered_keys(within).ravel(), side="right") - 1]
        past = ((within.ravel() - self._knots[below]) / self._gaps[below]).astype(numbers.dtype)  # A NaN stays.
        if random is not None:
            glitches = np.flatnonzero(random.random(len(below), np.float32) < _GLITCHES)
            whose = glitches % numbers.shape[1]
            below[glitches], past[glitches] = whose * self._basis.shape[1] + random.integers(self._own_knots[whose]), 0
        vectors = (np.arange(len(numbers))[:, None] * self._vectors + np.arange(numbers.shape[1])).ravel()
        return Entries(*map(np.concatenate, ([vectors, vectors], [below, below + (past > 0)], [1 - past, past])))


def _ordered_keys(numbers: np.ndarray) -> np.ndarray:
    """Whole numbers in the order of the columns and then of the float32 values, so that one search serves them all."""
    bits = (numbers + np.float32(0)).view(np.int32)  # The sum turns -0.0 into 0.0.
    return (bits ^ (bits >> 31) & 0x7FFFFFFF) + (np.arange(numbers.shape[1]) << 32)


def _basis(knots: np.ndarray, masses: np.ndarray, step_height: float) -> np.ndarray:
    """For each number, a matrix from its parameters to its knots: the line, and then the steps. All are centred."""
    centred = knots - (masses * knots).sum(axis=1, keepdims=True)
    spread = np.sqrt((masses * centred**2).sum(axis=1, keepdims=True))
    scores, heights = centred / np.where(spread > 0, spread, 1), step_height * (np.diff(knots, prepend=np.inf) > 0)
    basis = np.tri(knots.shape[1]) * heights[:, None, :]
    basis[:, :, 0] = scores / np.sqrt(1 + scores**2 / 9)  # It levels off at three standard deviations.
    return (basis - masses[:, None, :] @ basis).astype(np.float32)
