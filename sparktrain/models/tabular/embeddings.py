"""Turns a batch into a vector for each number and for each column of flags or ids."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sparktrain.data.bags import Bag, PaddedBag
from sparktrain.data.batch import Batch
from sparktrain.data.indexing import add_rows
from sparktrain.data.symbolic import Array, side_by_side, take
from sparktrain.data.vocabulary import UNKNOWN
from sparktrain.kernels import embeddings as kernels
from sparktrain.models.signature import Ids, Signature
from sparktrain.models.tabular.architecture import Architecture, embedded_numbers, trends_of, vectors_of_columns
from sparktrain.models.tabular.knots import Basis, Knots
from sparktrain.optim.rows import RowGradient

Parameters = Mapping[str, np.ndarray]
NUMBERS, FLAGS = "number_embeddings", "flag_embeddings"
_HALF_KNOWN = 3  # A flag that so many training rows set is left out half of the time.
_HALF_KNOWN_ID = 10  # The same for an id, whose row learns faster.
_HALF_KNOWN_TOKEN = 1.5  # The same for a token of text.


class Lookup(NamedTuple):
    """It adds multiples of a table's rows to the vectors of some examples.

    ``keys`` and ``weights`` have a row for each example, and ``targets`` has the vector that each of their columns adds
    to, or is just one for them all. Or all three are flat, and ``targets`` counts through all the examples' vectors.
    """

    table: str
    targets: np.ndarray
    keys: Array
    weights: Array  # Without them, each is 1.


class Embeddings:
    """A number's vector is interpolated between those of the knots around it. A flag's vector is a row of a table.

    Where some vectors interact, each row has one more after the others, which is the sum of their products. A
    vector holds each network's own values, one after another, so that one lookup serves them all.
    """

    def __init__(self, architecture: Architecture, signature: Signature) -> None:
        spans = signature.layout.spans
        self._networks, self._embedded = architecture.networks, embedded_numbers(spans)
        self._size = architecture.embedding_size * self._networks
        self._plain = np.setdiff1d(np.arange(len(signature.layout.numbers)), self._embedded)
        of_columns, self._looked_up = vectors_of_columns(spans)
        self._vector_of_flag = np.repeat(of_columns, [span.flags for span in spans])
        self._ids = list(zip(signature.ids, of_columns[[span.ids > 0 for span in spans]], strict=True))
        self._interacting = np.array(architecture.interacting, np.int64)
        self._is_token = np.repeat([span.novelty is not None for span in spans], [span.flags for span in spans])
        half_known = np.where(self._is_token, _HALF_KNOWN_TOKEN, _HALF_KNOWN)
        self._left_out = (half_known / (half_known + architecture.counts)).astype(np.float32)
        self._vectors = self._looked_up + bool(len(self._interacting))
        self.width = self._vectors * architecture.embedding_size + len(self._plain)  # For one network.

        self._knots, self._basis = Knots(architecture.knots), Basis(architecture)
        self._trends = trends_of(spans)
        self._vector_of_knot = np.tile(np.arange(len(self._embedded)), 2)
        self._adders: dict[bytes, np.ndarray] = {}  # By the lookups' targets.
        self._targets: dict[bytes, np.ndarray] = {}  # Those of the most rows so far, by those of one row.

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {NUMBERS: (*self._basis.line.shape[:2], self._size), FLAGS: (len(self._vector_of_flag), self._size)}

    def initialize(self, parameters: Parameters, random: np.random.Generator) -> None:
        numbers, flags = parameters[NUMBERS], parameters[FLAGS]
        numbers[:, 0] = random.normal(size=numbers[:, 0].shape)
        flags[:] = random.normal(0, 0.3, flags.shape) * (1 - self._left_out[:, None])
        flags[self._is_token] = 0  # A text's many random vectors would add up to noise.

    def first_tables(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        tables = {ids.column: random.standard_normal((len(ids.counts), self._size), np.float32) for ids, _ in self._ids}
        for values in tables.values():
            values *= 0.1
        return tables

    def tables(self, parameters: Parameters) -> Parameters:
        """What lookups read: the parameters, with the knots' vectors in place of the numbers' own."""
        return {**parameters, NUMBERS: self._basis.vectors(parameters[NUMBERS]).reshape(-1, self._size)}

    def look_up(self, batch: Batch, random: np.random.Generator | None) -> list[Lookup]:
        """In training, a flag or an id is left out by chance, more often if it is rare. So "unknown" is learned."""
        layout, of_flags = batch.layout, []
        of_ids = [
            self._of_bag(ids.column, own, 0, vector) for (ids, vector), own in zip(self._ids, batch.ids, strict=True)
        ]
        if batch.codes is not None:
            chosen = batch.one_hot(layout.code_flags)
            of_flags.append(Lookup(FLAGS, self._vector_of_flag.take(layout.code_flags), chosen.keys, chosen.weights))
        for bag, flags in zip(batch.bags, layout.bag_flags, strict=True):
            of_flags.append(self._of_bag(FLAGS, bag, flags.start, self._vector_of_flag[flags.start]))
        if random is not None:
            of_ids = [
                self._forgotten(self._flat(own), ids, random) for own, (ids, _) in zip(of_ids, self._ids, strict=True)
            ]
            of_flags = [self._thinned(list(map(self._flat, of_flags)), random)] if of_flags else []
        lookups = [*([self._between_knots(batch.numbers, random)] if len(self._embedded) else []), *of_flags, *of_ids]
        return lookups if random is None and (batch.is_symbolic or len(batch) == 1) else list(map(self._flat, lookups))

    def _of_bag(self, table: str, bag: Any, first: int, vector: int) -> Lookup:
        """The bag's keys count from the table's row ``first``. Single ids may stand in its place."""
        if isinstance(bag, Bag):
            keys = np.add(bag.keys, first, dtype=np.int64)
            if len(bag) > 1:
                return Lookup(table, bag.rows * self._vectors + vector, keys, bag.weights)
            return Lookup(table, np.array(vector), keys[None], bag.weights[None])
        if isinstance(bag, PaddedBag):
            keys = np.arange(bag.weights.shape[1]) if bag.keys is None else bag.keys
            return Lookup(table, np.array(vector), keys + first, bag.weights)
        return Lookup(table, np.array([vector]), bag[:, None], None)

    def _flat(self, lookup: Lookup) -> Lookup:
        table, vectors, keys, weights = lookup
        if keys.ndim == 1:
            return lookup
        if (targets := self._targets.get(key := vectors.tobytes())) is None or len(targets) < len(keys):
            targets = self._targets[key] = np.arange(len(keys))[:, None] * self._vectors + vectors
        targets = np.broadcast_to(targets[: len(keys)], keys.shape).ravel()
        return Lookup(
            table, targets, keys.ravel(), np.ones(keys.size, np.float32) if weights is None else weights.ravel()
        )

    @staticmethod
    def _forgotten(lookup: Lookup, ids: Ids, random: np.random.Generator) -> Lookup:
        chances = random.random(len(lookup.keys), np.float32) * (_HALF_KNOWN_ID + ids.counts.take(lookup.keys))
        return lookup._replace(keys=np.where(chances >= _HALF_KNOWN_ID, lookup.keys, UNKNOWN))

    def _thinned(self, lookups: list[Lookup], random: np.random.Generator) -> Lookup:
        """Leave out some of the flags that are set. They draw row by row, however the batch held them."""
        targets, keys, weights = (np.concatenate(parts) for parts in list(zip(*lookups, strict=True))[1:])
        kept = np.flatnonzero(weights)
        if len(lookups) > 1:
            kept = kept[np.argsort(targets[kept] // self._vectors * len(self._left_out) + keys[kept], kind="stable")]
        kept = kept[random.random(len(kept), np.float32) >= self._left_out.take(keys.take(kept))]
        return Lookup(FLAGS, targets.take(kept), keys.take(kept), weights.take(kept))

    def _between_knots(self, numbers: Array, random: np.random.Generator | None) -> Lookup:
        keys, weights = self._knots.around(numbers.take(self._embedded, axis=1) if len(self._plain) else numbers)
        if random is not None:
            self._knots.glitch(keys, weights, random)
            for trend in self._trends:
                self._knots.blur_time(keys, weights, trend, random)
        return Lookup(NUMBERS, self._vector_of_knot, keys, weights)

    def forward(self, tables: Parameters, batch: Batch, lookups: list[Lookup]) -> tuple[Array, Array]:
        """Give the inputs to the first layer in the shape (networks, rows, width), and the vectors among them."""
        parts, vectors = [], None
        if self._vectors:
            is_flat = lookups[0].weights is not None and lookups[0].weights.ndim == 1
            vectors = self._added(len(batch), tables, lookups) if is_flat else self._multiplied(tables, lookups)
            parts.append(vectors.reshape(-1, (self._vectors if is_flat else self._looked_up) * self._size))
            parts += [self._products(vectors)] if len(self._interacting) and not is_flat else []
        inputs = [self._by_network(side_by_side(parts))] if parts else []
        if len(self._plain):
            plain = batch.numbers.take(self._plain, axis=1).astype(tables[FLAGS].dtype, copy=False)
            inputs.append(plain[None].take(np.zeros(self._networks, np.int64), axis=0))
        return inputs[0] if len(inputs) == 1 else np.concatenate(inputs, axis=2), vectors

    def _by_network(self, rows: Array) -> Array:
        size = self._size // self._networks
        apart = rows.reshape(-1, self._networks, size).transpose(1, 0, 2) if self._networks > 1 else rows
        return apart.reshape(self._networks, -1, self._vectors * size)

    def _added(self, rows: int, tables: Parameters, lookups: list[Lookup]) -> np.ndarray:
        vectors = np.zeros((rows, self._vectors, self._size), tables[FLAGS].dtype)
        for table, targets, keys, weights in lookups:
            add_rows(vectors.reshape(-1, self._size), targets, tables[table], keys, weights)
        if len(self._interacting) and not kernels.multiply_pairs(vectors, self._interacting, self._pair_scale):
            vectors[:, -1] = self._products(vectors)
        return vectors

    def _products(self, vectors: Array) -> Array:
        factors = vectors.take(self._interacting, axis=1)
        return (np.square(factors.sum(axis=1)) - np.square(factors).sum(axis=1)) * self._pair_scale

    def _multiplied(self, tables: Parameters, lookups: list[Lookup]) -> Array:
        """Add the parts up with a matrix of 0 and 1. A graph cannot add by index, and for one row this is quicker."""
        parts = []
        for table, targets, keys, weights in lookups:
            found = take(tables[table], keys)
            parts.append(
                found if weights is None else found * weights[:, :, None] if targets.ndim else weights[:, None] @ found
            )
        targets = np.concatenate([lookup.targets for lookup in lookups], axis=None)
        if (key := targets.tobytes()) not in self._adders:
            self._adders[key] = (np.arange(self._looked_up)[:, None] == targets).astype(np.float32)
        return self._adders[key] @ side_by_side(parts)

    @property
    def _pair_scale(self) -> float:
        count = len(self._interacting)
        return 2 / (count * (count - 1) / 2) ** 0.5

    def shrink(self, parameters: Parameters, gradients: Parameters, penalties: np.ndarray) -> None:
        """Add the gradient of an L2 penalty, which has a factor for each network."""
        factors = np.repeat(penalties, self._size // self._networks).astype(parameters[FLAGS].dtype)
        for name in (NUMBERS, FLAGS):
            gradients[name][...] += parameters[name] * factors

    def penalty(self, parameters: Parameters, penalties: np.ndarray) -> float:
        tables = (
            parameters[name].reshape(-1, self._networks, self._size // self._networks) for name in (NUMBERS, FLAGS)
        )
        return sum(float(np.square(table).sum(axis=(0, 2)) @ penalties) for table in tables) / 2

    def backward(
        self, gradients: Parameters, lookups: list[Lookup], vectors: np.ndarray, delta: np.ndarray
    ) -> dict[str, RowGradient]:
        """Fill in the dense gradients, and return the row tables'. ``delta`` is the gradient by ``forward``'s rows."""
        size = self._size // self._networks
        by_network = delta[:, :, : self._vectors * size].reshape(self._networks, -1, size)
        of_vectors = np.ascontiguousarray(by_network.transpose(1, 0, 2)).reshape(-1, self._size)
        if len(chosen := self._interacting):
            by_row, scale = of_vectors.reshape(vectors.shape), 2 * self._pair_scale
            if not kernels.back_through_pairs(by_row, vectors, chosen, scale):
                factors = vectors.take(chosen, axis=1)
                by_row[:, chosen] += (factors.sum(axis=1, keepdims=True) - factors) * scale * by_row[:, -1:]
        of_knots, of_rows = np.zeros_like(gradients[NUMBERS]), {}
        dense = {NUMBERS: of_knots.reshape(-1, self._size), FLAGS: gradients[FLAGS]}
        gradients[FLAGS].fill(0)
        for table, targets, keys, weights in lookups:
            if table in dense:
                add_rows(dense[table], keys, of_vectors, targets, weights)
            else:
                of_rows[table] = RowGradient.of(keys, of_vectors, targets, weights)[0]
        self._basis.backward(of_knots, gradients[NUMBERS])
        return of_rows
