"""The part of a fitted model that scores raw rows, in this process or on an executor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data import arrow
from sparktrain.data.batch import matrix_of
from sparktrain.data.columns.ids import IdColumn
from sparktrain.data.columns.tensors import Sequences
from sparktrain.data.dataset import Matrix
from sparktrain.data.encoding.encoder import Block, Encoder
from sparktrain.data.heads.losses.classification import margins
from sparktrain.data.heads.queries import QueryHead
from sparktrain.data.vocabulary import UNKNOWN
from sparktrain.errors import DataError
from sparktrain.inference import shapley
from sparktrain.inference.calibration import CalibratedNetwork, Calibration
from sparktrain.models.base import Model, Network
from sparktrain.models.history.network import NO_ROW_SCORES
from sparktrain.models.signature import Signature
from sparktrain.randomness import generator
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.own_metrics import OwnMetrics
from sparktrain.training.state import State

# "prediction", "probability" or "raw", and the output's name; or "explanation", and a column's.
Score = tuple[str, str]
BASE_VALUE = "base_value"
# Reads a partition's labelled rows, and gives something that has a ``merge``.
Totalling = Callable[["Predictor", Iterable[pa.RecordBatch], "Task"], Any]


class Task(NamedTuple):
    """Where some rows are being scored."""

    partition: int = 0
    gpu: int | None = None

    def random(self, purpose: str) -> np.random.Generator:
        return generator(0, purpose, worker=self.partition)


@dataclass(frozen=True, eq=False)
class Predictor:
    model: Model
    encoder: Encoder
    state: State
    thresholds: Sequence[float] | None = None
    calibration: Calibration | None = None
    metrics: OwnMetrics | None = None
    scores_unknown_ids: bool = True  # Otherwise a row with one gets null.
    by: str | None = None  # A further column that labelled rows have.
    _networks: dict[int | None, Network] = field(default_factory=dict)

    def network(self, gpu: int | None = None) -> Network:
        if gpu not in self._networks:
            network = self.state.network(self.model, Signature.of(self.encoder), gpu)
            self._networks[gpu] = network
            if self.calibration:
                self._networks[gpu] = CalibratedNetwork(network, self.calibration, self.encoder.labels[0].loss)
        return self._networks[gpu]

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the networks, whose views pickle as copies."""
        return Predictor, tuple(getattr(self, part.name) for part in fields(self) if part.name != "_networks")

    def weighted_by(self, column: str | None) -> Predictor:
        return replace(self, encoder=replace(self.encoder, weight_column=column))

    def columns(self, *, labelled: bool) -> list[str]:
        """Those that a total over some rows reads."""
        own = self.encoder.columns if labelled else self.encoder.input_columns
        return own if self.by is None or self.by in own else [*own, self.by]

    def require_row_scores(self) -> None:
        if self.encoder.events:
            raise TypeError(NO_ROW_SCORES)

    def types(self, kinds: Iterable[str]) -> dict[Score, pa.DataType]:
        """The scores of those kinds that the model has. Only a classifier has probabilities."""
        self.require_row_scores()
        self.encoder.labels[0].require_predictions()
        if (kinds := list(kinds)) == ["explanation"]:
            return self._explanation_types()
        return {
            (kind, name): labels.prediction_type if kind == "prediction" else labels.probability_type
            for kind in kinds
            for name, labels in self.encoder.heads.items()
            if kind == "prediction" or labels.has_probabilities
        }

    def scores(
        self, batches: Iterable[pa.RecordBatch], kinds: Iterable[str], gpu: int | None = None
    ) -> dict[Score, pa.Array]:
        types = self.types(kinds)
        parts: dict[Score, list[pa.Array]] = {score: [] for score in types}
        for batch in self.cut(batches):
            inputs, is_explained = self.encoder.encode_inputs(batch), ("explanation", BASE_VALUE) in types
            columns = self._explained(inputs, gpu) if is_explained else self._scored(batch, inputs, types, gpu)
            for found, column in zip(parts.values(), columns, strict=True):
                found.append(column if self.scores_unknown_ids else pc.if_else(self._are_known(batch), column, None))
        return {score: pa.chunked_array(parts[score], kind).combine_chunks() for score, kind in types.items()}

    def _are_known(self, batch: pa.RecordBatch) -> np.ndarray:
        features = [feature for feature in self.encoder.features if isinstance(feature, IdColumn)]
        return np.all([feature.rows_of(feature.read(batch[feature.column])) != UNKNOWN for feature in features], axis=0)

    def _scored(
        self, batch: pa.RecordBatch, inputs: Any, scores: Iterable[Score], gpu: int | None
    ) -> Iterator[pa.Array]:
        outputs, heads = self.network(gpu).forward(inputs), self.encoder.heads
        for kind, name in scores:
            own, head = outputs[name] if isinstance(outputs, dict) else outputs, heads[name]
            if kind == "prediction":
                column = head.decode(head.predict(own, head.exposures(batch), self.thresholds))
            else:
                column = arrow.to_lists(head.probabilities(own) if kind == "probability" else margins(own))
            yield _unpadded(column, own, inputs) if head.is_ragged else column

    def _explanation_types(self) -> dict[Score, pa.DataType]:
        if not shapley.is_possible(self.encoder):
            raise TypeError(
                "explain is for a model with one label and one matrix of features, and this one has named inputs or "
                "outputs, or tensors. Call feature_importance."
            )
        if BASE_VALUE in (columns := self.encoder.feature_columns):
            raise DataError(
                f"explain adds a column {BASE_VALUE!r}, which is a feature's name. Rename it, and fit again."
            )
        kind = pa.float64() if Signature.of(self.encoder).outputs == 1 else pa.list_(pa.float64())
        return {("explanation", name): kind for name in (BASE_VALUE, *columns)}

    def _explained(self, inputs: Any, gpu: int | None) -> Iterator[pa.Array]:
        shares = shapley.contributions(partial(self._output, gpu), self.encoder, matrix_of(inputs), self._orders)
        if self.encoder.mean_shares is not None:
            means = self.encoder.mean_shares * (self.calibration.scale if self.calibration else 1)
            shares[0] += means.sum(axis=0)
            shares[1:] -= means[:, None]
        return (arrow.to_lists(own[:, 0] if own.shape[1] == 1 else own) for own in shares)

    @property
    def _orders(self) -> list[np.ndarray]:
        return shapley.orders_of(len(self.encoder.features), is_additive=self.model.is_linear)

    def _output(self, gpu: int | None, rows: Matrix) -> np.ndarray:
        return self.encoder.labels[0].on_own_scale(self.raw_outputs(rows, gpu))

    def raw_outputs(self, rows: Matrix, gpu: int | None = None) -> np.ndarray:
        network, size = self.network(gpu), self.model.scoring_rows
        return np.concatenate([network.forward(rows[start : start + size]) for start in range(0, rows.shape[0], size)])

    def mean_shares(self, sample: Matrix) -> np.ndarray:
        """Each column's mean share of the outputs of those training rows. See ``inference.shapley``."""
        return shapley.mean_shares(partial(self._output, None), self.encoder, sample, self._orders)

    def evaluate(self, batches: Iterable[pa.RecordBatch], task: Task) -> Evaluation:
        encoded = (self.encoder.encode(block, for_training=False) for block in self.blocks(batches))
        return Evaluation.of(self.network(task.gpu), self.encoder.heads, encoded, self.thresholds, self.metrics)

    def blocks(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
        return map(self.encoder.read, self.cut_labelled(batches))

    def cut_labelled(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """A ranker's rows come sorted by query, and are cut only between queries."""
        head = self.encoder.labels[0]
        return head.whole_queries(self.cut(batches)) if isinstance(head, QueryHead) else self.cut(batches)

    def cut(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        size = self.model.scoring_rows
        return (batch.slice(start, size) for batch in batches for start in range(0, len(batch), size))


def _unpadded(column: pa.Array, outputs: np.ndarray, inputs: Any) -> pa.Array:
    """Cut predictions for sequences to the length of the first input that was padded as long as they are."""
    for mask in inputs.features_masks.values():
        if mask.shape == outputs.shape[:2]:
            kept = Sequences.of(np.flatnonzero(mask), mask.sum(axis=1))
            return pa.ListArray.from_arrays(kept.offsets, column.flatten().take(kept.values))
    return column
