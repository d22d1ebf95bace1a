"""The one encoder from raw columns to minibatches, used alike for training, scoring and serving.

Its inputs and labels are parts with the same methods: ``read`` checks a batch, ``summarize`` and ``merge`` gather the
training rows' statistics, ``fit`` gives the finished part, and ``encode`` gives arrays.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data import arrow
from sparktrain.data.columns.base import FEW_ROWS, Column
from sparktrain.data.columns.tensors import Padded, Sequences
from sparktrain.data.dataset import DataSet, Matrix, MultiDataSet, Rows
from sparktrain.data.encoding.inputs import Input
from sparktrain.data.encoding.preprocessing import PACKED, Preprocess, Preprocessed, named
from sparktrain.data.heads.base import Head
from sparktrain.data.heads.classes import ClassLabels
from sparktrain.data.heads.events import Events
from sparktrain.data.heads.losses.own import LossFunction, OwnLoss
from sparktrain.data.heads.targets import Targets
from sparktrain.data.sql_types import paths
from sparktrain.errors import DataError
from sparktrain.serialization import NOT_STORED, storable

ClassWeight = str | Mapping[Any, float] | None
_SAMPLE_ROWS = 2


@dataclass(frozen=True, eq=False)
class Block:
    """Rows that have been read and checked, but not yet encoded: what each part's ``read`` gave."""

    rows: int
    inputs: list[list[object]]
    labels: list[Any]
    weights: np.ndarray | None

    def __len__(self) -> int:
        return self.rows

    def take(self, rows: np.ndarray) -> Block:
        chosen = partial(pc.take, indices=pa.array(rows), boundscheck=False)

        def taken(values: Any) -> Any:
            if isinstance(values, list):
                return [taken(each) for each in values]
            if isinstance(values, pa.DictionaryArray) and len(values.dictionary) > len(rows):
                return values.dictionary.take(chosen(values.indices)).dictionary_encode("encode")
            return chosen(values) if isinstance(values, pa.Array) else values[rows]

        return Block(
            len(rows), taken(self.inputs), taken(self.labels), None if self.weights is None else self.weights[rows]
        )


@dataclass(frozen=True, eq=False)
class Summary:
    """All that fitting an encoder needs to know of some training rows, and two of them to try a model on."""

    rows: int
    weight: float
    parts: list[Any]
    sample: Block


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Encoder:
    """With ``input_names`` or ``label_names`` it gives a ``MultiDataSet``. Without, it has one input and one label."""

    inputs: Sequence[Input]
    labels: Sequence[Head]
    input_names: Sequence[str] | None = None
    label_names: Sequence[str] | None = None
    weight_column: str | None = None
    class_weights: np.ndarray | None = None
    mean_weight: float = 1.0
    layouts: Mapping[str, pa.Array] | None = None  # By column, where its metadata gave one.
    instants: Mapping[str, str] | None = None  # The training session's zone, for each column of timestamps with a zone.
    struct_fields: Sequence[str] = ()  # Those of its columns that were fields of structs in training.
    centre: np.ndarray | None = None  # The training rows' mean, if they are encoded as one dense matrix.
    mean_shares: np.ndarray | None = None  # What ``explain`` moves from each column to the base value.
    shared_ids: Sequence[Sequence[str]] = ()  # Groups of columns that have one vocabulary.
    row_ids: Sequence[str] = field(default=(), metadata=NOT_STORED)  # Left out, but read by a further fit.
    row_names: str | None = field(
        default=None, metadata=NOT_STORED
    )  # A column for errors, while training rows are read.

    @property
    def preprocessed(self) -> Preprocessed | None:
        """The first input, if the user's function makes some of the network's own from it."""
        return self.inputs[0] if isinstance(self.inputs[0], Preprocessed) else None

    def with_function(self, function: Preprocess | None) -> Encoder:
        if self.preprocessed is None:
            return self
        return replace(self, inputs=[replace(self.preprocessed, function=function), *self.inputs[1:]])

    def with_loss(self, function: LossFunction | None) -> Encoder:
        """The same encoder with that function in its loss, if the loss is the user's own."""
        head = self.labels[0]
        if isinstance(head, Targets) and isinstance(head.objective, OwnLoss):
            return replace(self, labels=[replace(head, objective=replace(head.objective, function=function))])
        return self

    @property
    def network_inputs(self) -> dict[str, Input]:
        return (self.preprocessed.inputs if self.preprocessed else {}) | self.plain_inputs

    @property
    def plain_inputs(self) -> dict[str, Input]:
        """Those that no function of the user's reads. They come last."""
        pairs = zip(self.input_names or ["features"], self.inputs, strict=True)
        return {name: part for name, part in pairs if part is not self.preprocessed}

    @property
    def given_features(self) -> list[Column]:
        """The features, and the columns that were left out as row ids."""
        return [feature for each in self.inputs for feature in each.features]

    @property
    def given_columns(self) -> list[str]:
        return list(dict.fromkeys(feature.column for feature in self.given_features))

    @property
    def features(self) -> list[Column]:
        return [feature for feature in self.given_features if not feature.is_left_out]

    def reading_row_ids(self, present: Sequence[str]) -> Encoder:
        """One that also reads those of the left-out columns that are present."""
        left_out = [feature.column for feature in self.given_features if feature.is_left_out]
        return replace(self, row_ids=[name for name in left_out if name in present])

    @property
    def feature_columns(self) -> list[str]:
        return list(dict.fromkeys(feature.column for feature in self.features))

    @property
    def exposure(self) -> str | None:
        return self.labels[0].exposure

    @property
    def query(self) -> str | None:
        return self.labels[0].query

    @property
    def order(self) -> str | None:
        return self.labels[0].order

    @property
    def events(self) -> Events | None:
        """The head, if the rows are users' events."""
        return self.labels[0] if isinstance(self.labels[0], Events) else None

    @property
    def input_columns(self) -> list[str]:
        """Those that a prediction needs."""
        return list(dict.fromkeys([*self.feature_columns, *([] if self.exposure is None else [self.exposure])]))

    @property
    def label_columns(self) -> list[str]:
        return [name for each in self.labels for name in each.columns]

    @property
    def columns(self) -> list[str]:
        others = [name for name in (self.query, self.order, self.weight_column, self.row_names) if name is not None]
        return list(dict.fromkeys([*self.input_columns, *self.label_columns, *others, *self.row_ids]))

    @property
    def rows_in_a_batch(self) -> int:
        """How many raw rows can be held at once, for all that their types tell."""
        has_arrays = any(
            pa.types.is_list(head.prediction_type) for head in self.labels if not isinstance(head, ClassLabels)
        )
        return FEW_ROWS if has_arrays else min(feature.rows_in_a_batch for feature in self.features)

    @property
    def is_multi(self) -> bool:
        return self.input_names is not None or self.label_names is not None or self.preprocessed is not None

    @property
    def heads(self) -> dict[str, Head]:
        """The labels under their names in a ``MultiDataSet``."""
        return dict(zip(self.label_names or self.label_columns[:1] or ["score"], self.labels, strict=True))

    @property
    def class_labels(self) -> ClassLabels | None:
        """The label, if there is just one and it is a class for each row."""
        return self.labels[0] if len(self.labels) == 1 and isinstance(self.labels[0], ClassLabels) else None

    @property
    def _parts(self) -> list[Any]:
        return [*self.inputs, *self.labels]

    def leaves(self, names: Sequence[str]) -> list[str]:
        """Replace each struct among the names with those of its fields that are features."""
        return paths.known_leaves(names, [name for name in self.feature_columns if name in self.struct_fields])

    def for_columns(self, present: Sequence[str]) -> Encoder:
        """Validation rows are weighted only if they have the weight column too."""
        lacking: dict[str, Any] = {
            name: None for name in ("weight_column", "row_names") if getattr(self, name) not in present
        }
        return replace(self, **lacking, row_ids=[name for name in self.row_ids if name in present])

    def read(self, table: pa.RecordBatch) -> Block:
        weights = (
            None if self.weight_column is None else read_weights(self.weight_column, table.column(self.weight_column))
        )
        inputs = [part.read(table) for part in self.inputs]
        inputs[0] += [] if self.row_names is None else [table.column(self.row_names)]
        return Block(len(table), inputs, [part.read(table) for part in self.labels], weights)

    def summarize(self, block: Block) -> Summary:
        pairs = zip(self._parts, block.inputs + block.labels, strict=True)
        parts = [part.summarize(values, block.weights) for part, values in pairs]
        weight = len(block) if block.weights is None else float(block.weights.sum())
        return Summary(len(block), weight, parts, block.take(np.arange(_SAMPLE_ROWS) % len(block)))

    def merge(self, one: Summary, other: Summary) -> Summary:
        parts = [part.merge(a, b) for part, a, b in zip(self._parts, one.parts, other.parts, strict=True)]
        return Summary(one.rows + other.rows, one.weight + other.weight, parts, one.sample)

    def fit(self, summary: Summary, class_weight: ClassWeight = None) -> Encoder:
        far, summary = self._far(summary), self._pooled(summary)
        inputs = [
            part.tried_on(summary.sample.inputs[0], taken=self.plain_inputs)
            if isinstance(part, Preprocessed)
            else part.fit(each, far)
            for part, each in zip(self.inputs, summary.parts, strict=False)
        ]
        labels = [head.fit(seen) for head, seen in self.heads_with(summary)]
        return replace(self, inputs=inputs, labels=labels).reweighted(summary, class_weight)

    def _pooled(self, summary: Summary) -> Summary:
        """Give each column that shares its vocabulary the ids of them all."""
        parts = list(summary.parts)
        for group in self.shared_ids:
            places = [at for at, part in enumerate(self.inputs) if part.kind == "tensor" and part.columns[0] in group]
            whole = reduce(self.inputs[places[0]].features[0].merge, (parts[at].features[0] for at in places))
            for at in places:
                parts[at] = parts[at]._replace(features=[whole])
        return replace(summary, parts=parts)

    def _far(self, summary: Summary) -> float:
        """A feature's far value may be what explains a far target, so features may reach twice as far as those do."""
        return 2 * max(head.reach(seen) for head, seen in self.heads_with(summary))

    def unscaled(self) -> Encoder:
        """One whose matrices have the numbers as they came. Each input's ``scaled`` does the rest."""
        return replace(self, inputs=[part.unscaled() if part.is_scaled else part for part in self.inputs])

    def refit(self, summary: Summary, class_weight: ClassWeight = None, growing: Collection[str] = ()) -> Encoder:
        """For a warm start. The columns' summaries go on growing, and the ``growing`` inputs take in new values."""
        summary, names = self._pooled(summary), self.input_names or ["features"]
        fixed = {part.columns[0] for name, part in zip(names, self.inputs, strict=True) if name not in growing}
        fixed = {column for group in self.shared_ids if fixed & set(group) for column in group}
        growing = [
            name
            for name, part in zip(names, self.inputs, strict=True)
            if name in growing and part.columns[0] not in fixed
        ]
        triples = zip(names, self.inputs, summary.parts, strict=False)
        inputs = [part.refit(seen, self._far(summary), grows=name in growing) for name, part, seen in triples]
        labels = [head.refit(seen) for head, seen in self.heads_with(summary)]
        return replace(self, inputs=inputs, labels=labels).reweighted(summary, class_weight)

    def heads_with(self, summary: Summary) -> list[tuple[Head, Any]]:
        """Each head, with its part of the summary."""
        return list(zip(self.labels, summary.parts[len(self.inputs) :], strict=True))

    def reweighted(self, summary: Summary, class_weight: ClassWeight = None) -> Encoder:
        """The fitted encoder with the weights of those training rows, which need not be the ones it was fitted on."""
        class_weights, weight = None, summary.weight
        if self.class_labels is not None:
            by_class = self.class_labels.class_totals(summary.parts[-1])
            if class_weight is not None:
                class_weights = self.class_labels.weights_of_classes(class_weight, by_class)
                weight = float(class_weights @ by_class)
        if not weight > 0:
            source = "class_weight" if summary.weight > 0 else f"Column {self.weight_column!r}"
            raise DataError(f"{source} gives every training row a weight of zero. Give some rows a positive weight.")
        return replace(self, class_weights=class_weights, mean_weight=weight / summary.rows)

    def class_shares(self, summary: Summary) -> np.ndarray | None:
        """Each class's share of those rows' weight in the loss."""
        if self.class_labels is None:
            return None
        totals = self.class_labels.class_totals(summary.parts[-1])
        totals = totals if self.class_weights is None else totals * self.class_weights
        return totals / totals.sum()

    def encode_inputs(self, table: pa.RecordBatch) -> Matrix | MultiDataSet:
        """What a network's ``forward`` takes."""
        return self._inputs([part.read(table) for part in self.inputs])

    def _inputs(self, values: list[list[object]], for_shard: bool = False) -> Matrix | MultiDataSet:
        made = self.preprocessed.encoded(values[0]) if self.preprocessed else []
        return self.joined([*made, *self._plain(values, for_shard)], for_shard)

    def _plain(self, values: list[list[object]], for_shard: bool) -> list[Any]:
        pairs = zip(self.inputs, values, strict=True)
        return [part.encode(each, for_shard=for_shard) for part, each in pairs if part is not self.preprocessed]

    def joined(self, encoded: Sequence[Matrix | Padded | Sequences], for_shard: bool = False) -> Matrix | MultiDataSet:
        """What a network's ``forward`` takes, from what each input gave."""
        if not self.is_multi:
            return encoded[0]
        features, masks = named(list(self.network_inputs), encoded, pads=not for_shard)
        return MultiDataSet(features, features_masks=masks)

    def encode(self, block: Block, *, for_training: bool, for_shard: bool = False) -> Rows:
        """Class weights shape the training loss only. Rows for scoring keep their targets in float64."""
        labels = [part.encode(values) for part, values in zip(self.labels, block.labels, strict=True)]
        arrays, masks = named(list(self.heads), labels, pads=not for_shard)
        weights = block.weights
        if for_training:
            if self.class_weights is not None:
                weights = self.class_weights[next(iter(arrays.values()))] * (1 if weights is None else weights)
            weights = None if weights is None else (weights / self.mean_weight).astype(np.float32)
            wide = [name for name in arrays if name not in masks and arrays[name].dtype == "float64"]
            arrays |= {name: arrays[name].astype(np.float32) for name in wide}
        if for_shard and for_training and self.preprocessed and self.preprocessed.augments:
            encoded = [self.preprocessed.packed(block.inputs[0]), *self._plain(block.inputs, for_shard)]
            packed, lengths = named([PACKED, *self.plain_inputs], encoded, pads=False)
            inputs = MultiDataSet(packed, features_masks=lengths)
        else:
            inputs = self._inputs(block.inputs, for_shard)
        if not isinstance(inputs, MultiDataSet):
            return DataSet(inputs, next(iter(arrays.values())), weights)
        return replace(inputs, labels=arrays, labels_masks=masks, weights=weights)

    def sums(self, rows: Rows) -> np.ndarray | float:
        """What those rows, which are encoded for a shard, add to the ``centre``."""
        if not isinstance(rows, DataSet) or self.inputs[0].kind != "numbers":
            return 0.0
        return rows.features.sums()

    def centred(self, sums: np.ndarray | float, rows: int) -> Encoder:
        centre = (sums / rows).astype(np.float32) if isinstance(sums, np.ndarray) else None
        return replace(self, centre=centre, mean_shares=None)

    def count_by_class(self, rows: Rows | None = None) -> np.ndarray:
        """The rows of each class or, without classes, just one count."""
        if self.class_labels is None:
            return np.array([0 if rows is None else len(rows)])
        labels = np.zeros(0, int) if rows is None else rows.labels
        codes = next(iter(labels.values())) if isinstance(labels, dict) else labels
        return np.bincount(codes, minlength=len(self.class_labels.values))

    def describe(self) -> list[dict[str, object]]:
        return [
            {
                "column": feature.column,
                "kind": feature.kind,
                "width": feature.width,
                "nulls": feature.missing,
                "looks_like_id": feature.looks_like_id,
                "treatment": feature.treatment(),
            }
            for feature in self.given_features
        ]


def read_weights(name: str, column: pa.Array) -> np.ndarray:
    weights = arrow.to_float64(column)
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        found = "a null or NaN" if np.isnan(weights[bad][0]) else f"the value {weights[bad][0]}"
        raise DataError(
            f"Weight column {name!r} has {found}. Weights must be finite and not negative: fix or filter those rows."
        )
    return weights
