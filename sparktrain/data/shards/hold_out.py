"""Which rows are held out for validation: those whose key lies in certain ranges.

A key is a hash of a row's features or of its group, or else its time. So rows with the same key stay together, and
neither partitions nor order play a part. Ingest tallies the keys, and ``choosing.py`` settles the ranges from that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparktrain import checks
from sparktrain.data import arrow
from sparktrain.data.columns.clock import is_time
from sparktrain.data.dataset import Matrix
from sparktrain.data.encoding.encoder import Block, Encoder, Summary
from sparktrain.data.encoding.schema import require_columns
from sparktrain.data.shards import row_hashes
from sparktrain.data.shards.tallies import Tally, sample_of
from sparktrain.data.sql_types.collations import collation_of, keys_of
from sparktrain.data.vocabulary import digests_of
from sparktrain.errors import DataError
from sparktrain.randomness import generator, scramble
from sparktrain.serialization import storable

LABEL_BITS = np.uint64(2**24 - 1)
_MOST_KEYS, _MOST_KEYS_IN_A_VECTOR = 256, 32


@dataclass(frozen=True)
class ByColumn:
    column: str
    fraction: float = 0.1

    def __post_init__(self) -> None:
        name = type(self).__name__
        checks.instance(f"{name}'s column", self.column, str, "the name of a column")
        object.__setattr__(self, "fraction", checks.number(f"{name}'s fraction", self.fraction, "(0, 1)"))

    def require_column(self, schema: pa.Schema) -> None:
        name = type(self).__name__
        require_columns(schema.names, [self.column], f"{name}'s column")
        kind = schema.field(self.column).type
        if isinstance(self, ByTime) and not (is_time(kind) or arrow.is_number(kind)):
            raise DataError(f"ByTime's column {self.column!r} is {kind}. Cast it to a date, a timestamp or a number.")
        if pa.types.is_nested(kind):
            raise DataError(f"{name}'s column {self.column!r} is {kind}. Name a column with one value in each row.")


@storable
class ByGroup(ByColumn):
    """As ``validation``, it holds out whole groups, and so tells how a model does on groups that it has never seen.

    Args:
        column: Rows with the same value here are a group, as are those with a null. It need not be a feature.
        fraction: About this share of the rows is held out.
    """


@storable
class ByTime(ByColumn):
    """As ``validation``, it holds out the latest rows, and so tells how a model does in the time after its own.

    Args:
        column: Dates, timestamps or numbers. Rows with a null are trained on. It need not be a feature.
        fraction: About this share of the rows is held out. Rows of the same moment stay together.
    """


class Key(NamedTuple):
    """What may keep rows together: equal features, equal features and labels, or a column's groups or times."""

    kind: Literal["features", "rows", "groups", "time"]
    column: str = ""
    place: int | None = None  # Among a block's columns, if the key can be made again from there.
    element: int | None = None  # In a vector.


FEATURES, ROWS = Key("features"), Key("rows")
Keys = Mapping[Key, np.ndarray]


@dataclass(frozen=True, eq=False)
class Findings:
    """What a pass has found in some rows: the summary of those that train, and for each key some tallies of all."""

    summary: Summary | None = None
    bins: Mapping[Key, Tally] = field(default_factory=dict)  # The rows by key. A row's value is its class.
    classes: Mapping[Key, Tally] = field(default_factory=dict)  # The rows by class. A row's value is its key.
    samples: Mapping[Key, Tally] = field(default_factory=dict)  # A row's value is its hash, ending in its label's.

    def summarizing(self, summary: Summary | None, encoder: Encoder) -> Findings:
        """These findings, with those training rows added to the summary."""
        mine = self.summary
        return replace(self, summary=encoder.merge(mine, summary) if mine and summary else mine or summary)

    def merge(self, other: Findings, encoder: Encoder) -> Findings:
        def merged(one: Mapping[Key, Tally], two: Mapping[Key, Tally], cut: Callable[[Tally], Tally]) -> Any:
            return {**one, **two, **{key: cut(one[key].merge(two[key])) for key in one if key in two}}

        return Findings(
            self.summarizing(other.summary, encoder).summary,
            merged(self.bins, other.bins, Tally.binned),
            merged(self.classes, other.classes, lambda tally: tally),
            merged(self.samples, other.samples, Tally.sampled),
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class HoldOut:
    """Holds out the rows whose key has reached an odd number of the ``edges``."""

    fraction: float
    seed: int
    is_asked_for: bool  # By the user, and not just by the model's recipe.
    by: ByColumn | None = None
    collation: str | None = None  # Of the column that ``by`` names.
    key: Key = FEATURES
    edges: np.ndarray | None = None  # None until a tally has shown where they must be.
    kept_classes: np.ndarray | None = None  # The digests of classes whose rows all train.
    is_settled: bool = False
    scores_training_rows: bool = False  # In place of held-out ones, where the user wants a figure and none can be had.

    @classmethod
    def presumed(
        cls, encoder: Encoder, schema: pa.Schema, validation: float | ByColumn, seed: int, *, is_asked_for: bool
    ) -> HoldOut:
        """The likeliest hold-out, by the schema alone. Where it proves right, ingest takes a single pass."""
        if isinstance(validation, ByColumn):
            is_asked_for = True
        elif encoder.query is not None:
            validation = ByGroup(encoder.query, validation)
        if isinstance(validation, ByColumn):
            validation.require_column(schema)
            collation = collation_of(schema.field(validation.column))
            hold_out = cls(
                fraction=validation.fraction, seed=seed, is_asked_for=is_asked_for, by=validation, collation=collation
            )
            return hold_out.presuming(Key("time" if isinstance(validation, ByTime) else "groups", validation.column))
        hold_out = cls(fraction=validation, seed=seed, is_asked_for=is_asked_for)
        return hold_out if any(column.kind == "time" for column in encoder.features) else hold_out.presuming(FEATURES)

    def presuming(self, key: Key) -> HoldOut:
        """Hashes are spread evenly, so the highest of them make up the fraction."""
        edge = min(int((1 - self.fraction) * 2**64), 2**64 - 1)
        return replace(self, key=key, edges=None if key.kind == "time" else np.array([edge], np.uint64))

    @property
    def salt(self) -> int:
        return int(generator(self.seed, "hold out").integers(2**62))

    def read(self, encoder: Encoder, batch: pa.RecordBatch, block: Block, earlier: Findings) -> tuple[Keys, Findings]:
        """The keys that must travel with the block, and the earlier findings with its rows added to their tallies."""
        if encoder.class_labels is not None:
            encoder.class_labels.summarize(block.labels[0])  # It refuses too many classes.
        classes, salt = _classes(encoder, block), self.salt
        if self.by:
            column = keys_of(batch.column(self.by.column), self.collation)
            named = row_hashes.in_order(column) if self.key.kind == "time" else scramble(digests_of(column), salt)
            return {self.key: named}, _tallied(earlier, {self.key: named}, classes)
        inputs = row_hashes.stable_values(encoder, batch, block)
        features, cells = row_hashes.of_rows(inputs, len(block))
        labels = classes if encoder.class_labels else row_hashes.of_rows([[y] for y in block.labels], len(block))[0]
        keys = {FEATURES: scramble(features, salt), ROWS: scramble(features + labels, salt)}
        keys |= islice(_column_keys(encoder, block, inputs, cells, salt), _MOST_KEYS)
        marks = keys[ROWS] & ~LABEL_BITS | labels & LABEL_BITS
        found = _tallied(earlier, {key: keys[key] for key in keys if key.kind in ("features", "time")}, classes)
        samples = {key: sample_of(keys[key], marks, earlier.samples.get(key)) for key in keys if key.kind != "time"}
        return {key: keys[key] for key in keys if key.place is None}, replace(found, samples=samples)

    def tallied(self, encoder: Encoder, block: Block, keys: Keys, earlier: Findings) -> Findings:
        if self.is_settled:
            return earlier
        return _tallied(earlier, {self.key: self._values(block, keys)}, _classes(encoder, block))

    def holds(self, block: Block, keys: Keys) -> np.ndarray:
        """A mask over the block's rows."""
        assert self.edges is not None
        is_held = np.searchsorted(self.edges, self._values(block, keys), side="right") % 2 == 1
        if self.kept_classes is not None:
            is_held &= ~np.isin(digests_of(block.labels[0]), self.kept_classes)
        return is_held

    def _values(self, block: Block, keys: Keys) -> np.ndarray:
        if self.key.place is None:
            return keys[self.key]
        values = list(chain.from_iterable(block.inputs))[self.key.place]
        if self.key.kind == "time":
            return row_hashes.in_order(values)
        return scramble(_elements(row_hashes.cells(values))[self.key.element or 0], self.salt)


def _column_keys(
    encoder: Encoder, block: Block, inputs: list[list[Any]], cells: list[Matrix], salt: int
) -> Iterator[tuple[Key, np.ndarray]]:
    """The key of each column of single values, and of each of a vector's first elements."""
    raw = int(encoder.preprocessed is not None)  # Those columns are hashed as one, and give no keys.
    features = chain.from_iterable(part.features for part in encoder.inputs[raw:])
    columns = zip(
        features, *(chain.from_iterable(own[raw:]) for own in (block.inputs, inputs)), cells[raw:], strict=True
    )
    for place, (column, values, stable, own_cells) in enumerate(columns, len(block.inputs[0]) * raw):
        if column.kind == "time":
            yield Key("time", column.column, place), row_hashes.in_order(values)
        elif isinstance(stable, pa.Array):
            yield Key("groups", column.column, place if stable is values else None), scramble(own_cells[:, 0], salt)
        elif stable is values and column.kind != "tensor":
            for element, hashes in enumerate(_elements(own_cells)):
                yield Key("groups", column.column, place, element), scramble(hashes, salt)


def _elements(cells: Matrix) -> np.ndarray:
    first = cells[:, :_MOST_KEYS_IN_A_VECTOR]
    return (first.toarray() if sparse.issparse(first) else first).T


def _classes(encoder: Encoder, block: Block) -> np.ndarray:
    """The digest of each row's class. Without classes, all rows count as one."""
    return digests_of(block.labels[0]) if encoder.class_labels else np.zeros(len(block), np.uint64)


def _tallied(earlier: Findings, keys: Keys, classes: np.ndarray) -> Findings:
    bins = {key: Tally.of(values, classes, earlier.bins.get(key)).binned() for key, values in keys.items()}
    by_class = {key: Tally.of(classes, values, earlier.classes.get(key)) for key, values in keys.items()}
    return replace(earlier, bins=bins, classes=by_class)
