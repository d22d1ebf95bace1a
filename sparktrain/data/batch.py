"""``Batch``: the encoded features of some rows, as they are stored, trained on and served."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sparktrain.data.bags import Bag, PaddedBag, Weights
from sparktrain.data.dataset import Matrix
from sparktrain.data.indexing import ranges
from sparktrain.data.symbolic import Array, side_by_side
from sparktrain.kernels import rows as kernels


class Span(NamedTuple):
    """The features that one column gives, in their order."""

    numbers: int = 0
    codes: Sequence[int] = ()  # How many one-hot features each of its codes chooses among.
    bag: int = 0  # How many keys its bag has.
    ids: int = 0  # How many rows its table of ids has.
    novelty: float | None = None  # For the bag of a text column, the share of rows whose text no other row has.
    direction: int = 0  # 1 if the outputs must not fall as its number rises, and -1 if they must not rise.
    years: float | None = (
        None  # For a time, how many training spans. Its numbers start with a trend and a season's two.
    )

    @property
    def flags(self) -> int:
        """How many features its codes and its bag have."""
        return sum(self.codes) + self.bag

    @property
    def width(self) -> int:
        return self.numbers + self.flags + self.ids


class Layout:
    """Where the parts of a batch stand among the features of its matrix.

    Attributes:
        is_sparse: The matrix is a SciPy array, and not a NumPy one.
        keeps_codes: The model takes the batch itself. Any other is given the matrix.
        numbers: The place of each number.
        codes: The first place of each code.
        bags, ids: The places of each bag, and of each column of ids.
    """

    def __init__(self, spans: Sequence[Span], is_sparse: bool = False, keeps_codes: bool = False) -> None:
        self.spans, self.is_sparse, self.keeps_codes = spans, is_sparse, keeps_codes
        *starts, self.width = accumulate((span.width for span in spans), initial=0)
        self.starts = np.array(starts, np.int64)
        self.numbers = ranges(self.starts, np.array([span.numbers for span in spans], np.int64))
        codes, self.bags, self.ids = [], list[range](), list[range]()
        for start, span in zip(starts, spans, strict=True):
            *firsts, end = accumulate(span.codes, initial=start + span.numbers)
            codes += firsts
            self.bags += [range(end, end + span.bag)] if span.bag else []
            self.ids += [range(end, end + span.ids)] if span.ids else []
        self.codes = np.array(codes, np.int64)

        # The same among the flags alone, which are all the features but numbers and ids.
        others = np.cumsum([span.numbers + span.ids for span in spans], dtype=np.int64)
        self.flags = self.width - int(others[-1:].sum())
        self.code_flags = self.codes - others.repeat([len(span.codes) for span in spans])
        others = others[[span.bag > 0 for span in spans]].tolist()
        self.bag_flags = [range(bag.start - by, bag.stop - by) for bag, by in zip(self.bags, others, strict=True)]


@dataclass(eq=False, slots=True)
class Batch:
    """The arrays may be symbols of an ONNX graph. A matrix that has no columns is ``None``.

    Attributes:
        numbers: Normalized float32 values.
        codes: int64. Each chooses one of its one-hot features, or none with -1.
        bags: One for each hashed column and each sparse vector.
        ids: For each column of ids, each row's place in the vocabulary, or a bag of such places.
    """

    layout: Layout
    numbers: Array
    codes: Array
    bags: Sequence[Any] = ()
    ids: Sequence[Any] = ()

    @classmethod
    def of(cls, features: Batch | Matrix, layout: Layout) -> Batch:
        """The batch itself, or the one for a matrix. A hook may have put any values there, so codes become bags."""
        if isinstance(features, Batch):
            return features
        if features.shape[1] != layout.width:
            raise ValueError(f"The rows have {features.shape[1]} features, but the model takes {layout.width}.")
        layout = _with_bags_for_codes(layout)
        entries = sparse.coo_array(sparse.csr_array(features) if sparse.issparse(features) else features)
        columns = np.searchsorted(layout.starts, entries.col, "right") - 1
        order = np.flatnonzero(entries.data)
        order = order[np.argsort(columns[order], kind="stable")]
        edges = np.searchsorted(columns[order], np.arange(len(layout.spans) + 1))

        def bag(places: range) -> Bag:
            column = np.searchsorted(layout.starts, places.start, "right") - 1
            own = order[edges[column] : edges[column + 1]]
            own = own[entries.col[own] >= places.start]
            return Bag.of_entries(
                entries.row[own], entries.col[own] - places.start, entries.data[own], entries.shape[0]
            )

        numbers = features[:, layout.numbers] if len(layout.numbers) else None
        numbers = numbers.toarray() if numbers is not None and sparse.issparse(numbers) else numbers
        return cls(layout, numbers, None, list(map(bag, layout.bags)), list(map(bag, layout.ids)))

    @property
    def _first(self) -> Any:
        if self.numbers is not None:
            return self.numbers
        return (self.bags or self.ids)[0] if self.codes is None else self.codes

    @property
    def is_symbolic(self) -> bool:
        return not isinstance(self._first, np.ndarray | Bag)

    def __len__(self) -> int:
        return len(self._first)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the matrix."""
        return len(self), self.layout.width

    @property
    def size(self) -> int:
        """How many values it holds."""
        parts = [part for part in (self.numbers, self.codes, *self.bags, *self.ids) if part is not None]
        return sum((part.keys if isinstance(part, Bag) else part).size for part in parts)

    def __getitem__(self, rows: slice | np.ndarray) -> Batch:
        numbers, codes = (None if part is None else part[rows] for part in (self.numbers, self.codes))
        return Batch(self.layout, numbers, codes, [bag[rows] for bag in self.bags], [ids[rows] for ids in self.ids])

    def with_column(self, other: Batch, column: int) -> Batch:
        """The same rows with that column's features from another batch."""
        layout, start = self.layout, int(self.layout.starts[column])
        own = range(start, start + layout.spans[column].width)

        def matrix(mine: Array, theirs: Array, places: np.ndarray) -> Array:
            is_own = (places >= own.start) & (places < own.stop)
            return np.where(is_own, theirs, mine) if is_own.any() else mine

        def parts(*lists: Sequence[Any]) -> list[Any]:
            return [theirs if places.start in own else mine for mine, theirs, places in zip(*lists, strict=True)]

        numbers, codes = (
            matrix(self.numbers, other.numbers, layout.numbers),
            matrix(self.codes, other.codes, layout.codes),
        )
        return Batch(
            layout, numbers, codes, parts(self.bags, other.bags, layout.bags), parts(self.ids, other.ids, layout.ids)
        )

    def one_hot(self, starts: np.ndarray) -> PaddedBag:
        """The codes as keys, each counted from its own start. One that chooses nothing weighs 0."""
        return PaddedBag(np.maximum(self.codes, 0) + starts, (self.codes >= 0).astype(np.float32))

    def _all_bags(self) -> list[tuple[Any, range]]:
        return list(zip([*self.bags, *map(as_bag, self.ids)], [*self.layout.bags, *self.layout.ids], strict=True))

    def times(self, weights_of: Weights) -> Array:
        """Multiply the matrix by a row of weights for each feature, without building it."""
        terms = [bag.times(weights_of, places) for bag, places in self._all_bags()]
        if self.numbers is not None:
            terms.append(self.numbers @ weights_of(self.layout.numbers))
        if self.codes is not None:
            terms.append(self.one_hot(self.layout.codes).times(weights_of, range(self.layout.width)))
        return sum(terms[1:], terms[0])

    def sums(self) -> np.ndarray:
        """Add up each column of the matrix."""
        sums = np.zeros(self.layout.width)
        if self.codes is not None:
            sums += np.bincount((self.codes + self.layout.codes)[self.codes >= 0], minlength=len(sums))
        if self.numbers is not None:
            sums[self.layout.numbers] = self.numbers.sum(axis=0, dtype=np.float64)
        for bag, places in self._all_bags():
            sums[places.start : places.stop] = np.bincount(bag.keys, bag.weights, len(places))
        return sums

    def matrix(self) -> Matrix:
        """The rows with a feature for each category, key and id."""
        if self.numbers is not None and len(self.layout.numbers) == self.layout.width:
            return self.numbers
        if self.is_symbolic:
            return self._symbolic_matrix()
        return self._sparse_matrix() if self.layout.is_sparse else self._dense_matrix()

    def _dense_matrix(self) -> np.ndarray:
        layout, matrix = self.layout, np.zeros(self.shape, np.float32)
        numbers = np.zeros((len(matrix), 0), np.float32) if self.numbers is None else self.numbers
        codes = np.zeros((len(matrix), 0), np.int64) if self.codes is None else self.codes
        if not kernels.expand_codes(numbers, layout.numbers, codes, layout.codes, matrix):
            matrix[:, layout.numbers] = numbers
            places = codes + layout.codes + np.arange(len(matrix))[:, None] * layout.width
            matrix.reshape(-1)[places[codes >= 0]] = 1
        for bag, span in self._all_bags():
            matrix[:, span.start : span.stop] = bag.dense(len(span))
        return matrix

    def _sparse_matrix(self) -> sparse.csr_array:
        layout, bags = self.layout, self._all_bags()
        if len(bags) == 1 and len(bags[0][1]) == layout.width:
            return bags[0][0].matrix(layout.width)
        parts = [(bag.weights, bag.rows, bag.keys + places.start) for bag, places in bags]
        if self.numbers is not None:
            rows, slots = np.nonzero(self.numbers)
            parts.append((self.numbers[rows, slots], rows, layout.numbers[slots]))
        if self.codes is not None:
            rows, slots = np.nonzero(self.codes >= 0)
            parts.append((np.ones(len(rows), np.float32), rows, self.codes[rows, slots] + layout.codes[slots]))
        values, *indices = zip(*parts, strict=True)
        places = tuple(np.concatenate(part, dtype=np.int32) for part in indices)
        return sparse.csr_array((np.concatenate(values, dtype=np.float32), places), self.shape)

    def _symbolic_matrix(self) -> Array:
        layout = self.layout
        parts = [(bag.dense(len(places)), np.array(places)) for bag, places in self._all_bags()]
        parts += [] if self.numbers is None else [(self.numbers, layout.numbers)]
        if self.codes is not None:
            places = np.setdiff1d(np.arange(layout.width), np.concatenate([np.arange(0), *(at for _, at in parts)]))
            parts.append((self.one_hot(places.searchsorted(layout.codes)).dense(len(places)), places))
        order = np.argsort(np.concatenate([places for _, places in parts]))
        return side_by_side([values for values, _ in parts]).take(order, axis=1)


def as_bag(ids: Any) -> Any:
    """A column of ids as a bag, which for single ids has one key in each row."""
    if isinstance(ids, np.ndarray):
        return Bag(np.arange(len(ids) + 1), ids, np.ones(len(ids), np.float32))
    return ids if isinstance(ids, Bag | PaddedBag) else PaddedBag(ids[:, None], (ids >= 0).astype(np.float32)[:, None])


def matrix_of(features: Batch | Matrix) -> Matrix:
    return features.matrix() if isinstance(features, Batch) else features


def _with_bags_for_codes(layout: Layout) -> Layout:
    return Layout([Span(span.numbers, (), span.flags, span.ids) for span in layout.spans], layout.is_sparse, True)
