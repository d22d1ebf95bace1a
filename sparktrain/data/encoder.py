"""The one encoder from raw columns to a ``DataSet``, used alike for training, scoring and serving."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparktrain.data import vectors
from sparktrain.data.dataset import DataSet, Matrix
from sparktrain.data.features import Feature, is_worth_sparse
from sparktrain.data.labels import ClassLabels, Targets
from sparktrain.data.limits import MAX_WIDTH
from sparktrain.data.normalize import Normalizer
from sparktrain.data.summaries import Counts, Moments
from sparktrain.errors import DataError
from sparktrain.plain import storable

ClassWeight = str | Mapping[Any, float] | None


@dataclass(frozen=True, eq=False)
class Block:
    """Rows that have been read and checked, but not yet encoded. Each column is an Arrow array or a matrix."""

    features: list[Any]
    labels: Any
    weights: np.ndarray | None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> Block:
        def taken(values: Any) -> Any:
            if isinstance(values, pa.DictionaryArray) and len(values.dictionary) > len(rows):
                return values.dictionary.take(values.indices.take(rows)).dictionary_encode("encode")
            return values.take(rows) if isinstance(values, pa.Array) else values[rows]

        weights = None if self.weights is None else self.weights[rows]
        return Block([taken(values) for values in self.features], taken(self.labels), weights)


@dataclass(frozen=True, eq=False)
class Summary:
    """All that fitting an encoder needs to know of some training rows."""

    rows: int
    weight: float
    features: list[Any]
    labels: Any


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Encoder:
    """``read`` and ``summarize`` take one pass over the training rows; ``fit`` then gives the encoder that encodes.

    Features come in the order of their columns.
    """

    features: Sequence[Feature]
    labels: ClassLabels | Targets
    normalizer: Normalizer
    weight_column: str | None = None
    class_weights: np.ndarray | None = None
    mean_weight: float = 1.0

    @property
    def feature_columns(self) -> list[str]:
        return [feature.column for feature in self.features]

    @property
    def columns(self) -> list[str]:
        weight = [] if self.weight_column is None else [self.weight_column]
        return list(dict.fromkeys([*self.feature_columns, *self.labels.columns, *weight]))

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    @property
    def is_sparse(self) -> bool:
        return is_worth_sparse(self.width, sum(feature.values_in_a_row for feature in self.features))

    def for_columns(self, present: Sequence[str]) -> Encoder:
        """Validation rows are weighted only if they have the weight column too."""
        return self if self.weight_column in present else replace(self, weight_column=None)

    def read_features(self, table: pa.RecordBatch) -> list[Any]:
        columns = []
        for feature in self.features:
            array = table.column(feature.column)
            if array.null_count == len(array) and not feature.accepts(array.type):
                array = pa.nulls(len(array))  # pandas calls a column of nothing but gaps a float column.
            feature.require_type(array.type)
            columns.append(feature.read(array))
        return columns

    def read(self, table: pa.RecordBatch) -> Block:
        weights = None if self.weight_column is None else _read_weights(self.weight_column, table)
        return Block(self.read_features(table), self.labels.read(table), weights)

    def summarize(self, block: Block) -> Summary:
        features = [feature.summarize(values) for feature, values in zip(self.features, block.features, strict=True)]
        weight = len(block) if block.weights is None else float(block.weights.sum())
        return Summary(len(block), weight, features, self.labels.summarize(block.labels, block.weights))

    def merge(self, one: Summary, other: Summary) -> Summary:
        features = [
            feature.merge(a, b) for feature, a, b in zip(self.features, one.features, other.features, strict=True)
        ]
        labels = self.labels.merge(one.labels, other.labels)
        return Summary(one.rows + other.rows, one.weight + other.weight, features, labels)

    def fit(self, summary: Summary, class_weight: ClassWeight = None) -> Encoder:
        pairs = [
            feature.fit(each, summary.rows, self.normalizer)
            for feature, each in zip(self.features, summary.features, strict=True)
        ]
        moments = [each for _, each in pairs if each is not None]
        labels, class_weights, weight = self.labels.fit(summary.labels), None, summary.weight
        if class_weight is not None and isinstance(labels, ClassLabels) and isinstance(summary.labels, Counts):
            class_weights = labels.weights_of_classes(class_weight, summary.labels)
            weight = float(class_weights @ summary.labels.weights)
        if not weight > 0:
            source = "class_weight" if summary.weight > 0 else f"Column {self.weight_column!r}"
            raise DataError(f"{source} gives every training row a weight of zero. Give some rows a positive weight.")
        fitted = replace(
            self,
            features=[feature for feature, _ in pairs],
            labels=labels,
            normalizer=replace(self.normalizer, state=Moments.side_by_side(moments) if moments else None),
            class_weights=class_weights,
            mean_weight=weight / summary.rows,
        )
        if fitted.width > MAX_WIDTH:
            widest = max(fitted.features, key=lambda feature: feature.width)
            raise DataError(
                f"The columns give {fitted.width:,} features, above the limit of {MAX_WIDTH:,}. "
                f"{widest.column!r} gives {widest.width:,} of them. "
                "Leave columns out, or hash them into fewer buckets with hash_features=."
            )
        return fitted

    def encode_features(self, columns: list[Any]) -> Matrix:
        pairs = list(zip(self.features, columns, strict=True))
        numbers = self._normalized([feature.numbers(values) for feature, values in pairs])
        entries = [feature.entries(values) for feature, values in pairs]
        pieces = [piece for pair in zip(numbers, entries, strict=True) for piece in pair if piece is not None]
        if self.is_sparse:
            return sparse.csr_array(sparse.hstack([sparse.coo_array(piece) for piece in pieces], dtype=np.float32))
        if len(pieces) == 1 and isinstance(pieces[0], np.ndarray):
            return pieces[0].astype(np.float32, copy=False)
        matrix, start = np.zeros((pieces[0].shape[0], self.width), np.float32), 0
        for piece in pieces:
            if isinstance(piece, np.ndarray):
                matrix[:, start : start + piece.shape[1]] = piece
            else:
                matrix[piece.row, start + piece.col] = piece.data
            start += piece.shape[1]
        return matrix

    def _normalized(self, parts: list[np.ndarray | None]) -> list[np.ndarray | None]:
        """The parts are normalized side by side, because some normalizers work along the row."""
        present = [part for part in parts if part is not None]
        if not present:
            return parts
        joined = self.normalizer.normalize(np.hstack(present) if len(present) > 1 else present[0])
        normalized = iter(np.hsplit(joined, np.cumsum([part.shape[1] for part in present[:-1]], dtype=int)))
        return [None if part is None else next(normalized) for part in parts]

    def encode(self, block: Block, *, for_training: bool) -> DataSet:
        """Class weights shape the training loss only. Rows for scoring keep their targets in float64."""
        labels, weights = self.labels.encode(block.labels), block.weights
        if for_training and self.class_weights is not None:
            weights = self.class_weights[labels] * (1 if weights is None else weights)
        if for_training and weights is not None:
            weights = (weights / self.mean_weight).astype(np.float32)
        if for_training and isinstance(self.labels, Targets):
            labels = labels.astype(np.float32)
        return DataSet(self.encode_features(block.features), labels, weights)

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "column": feature.column,
                "kind": feature.kind,
                "width": feature.width,
                "nulls": feature.missing,
                "looks_like_id": feature.looks_like_id,
                "treatment": feature.treatment(),
            }
            for feature in self.features
        ]


def _read_weights(name: str, table: pa.RecordBatch) -> np.ndarray:
    weights = vectors.to_float64(table.column(name))
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        found = "a null or NaN" if np.isnan(weights[bad][0]) else f"the value {weights[bad][0]}"
        raise DataError(
            f"Weight column {name!r} has {found}. Weights must be finite and not negative: fix or filter those rows."
        )
    return weights
