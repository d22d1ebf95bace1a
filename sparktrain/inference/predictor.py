"""The part of a fitted model that scores raw rows, in this process or on an executor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.features.tensors import Sequences
from sparktrain.data.encoding.labels import ClassLabels, Labels, TensorLabels
from sparktrain.models.base import Model, Network
from sparktrain.models.losses import margins, over_thresholds, probabilities
from sparktrain.models.signature import Signature
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.state import State

Score = tuple[str, str]  # "prediction", "probability" or "raw", and the output's name.
_BY_CLASS = {"probability": probabilities, "raw": margins}


@dataclass(frozen=True, eq=False)
class Predictor:
    model: Model
    encoder: Encoder
    state: State
    thresholds: Sequence[float] | None = None
    _networks: dict[int | None, Network] = field(default_factory=dict)

    def network(self, gpu: int | None = None) -> Network:
        if gpu not in self._networks:
            self._networks[gpu] = self.state.network(self.model, Signature.of(self.encoder), gpu)
        return self._networks[gpu]

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the networks, whose views pickle as copies."""
        return Predictor, (self.model, self.encoder, self.state, self.thresholds)

    def weighted_by(self, column: str | None) -> Predictor:
        return replace(self, encoder=replace(self.encoder, weight_column=column))

    def types(self, kinds: Iterable[str]) -> dict[Score, pa.DataType]:
        """The scores of those kinds that the model has. Only a class for each row has probabilities."""
        return {
            (kind, name): labels.prediction_type if kind == "prediction" else pa.list_(pa.float64())
            for kind in kinds
            for name, labels in self.encoder.heads.items()
            if kind == "prediction" or isinstance(labels, ClassLabels)
        }

    def scores(
        self, batches: Iterable[pa.RecordBatch], kinds: Iterable[str], gpu: int | None = None
    ) -> dict[Score, pa.Array]:
        types, heads = self.types(kinds), self.encoder.heads
        parts: dict[Score, list[pa.Array]] = {score: [] for score in types}
        for batch in self._cut(batches):
            inputs = self.encoder.encode_inputs(batch)
            outputs = self.network(gpu).forward(inputs)
            for (kind, name), found in parts.items():
                own = outputs[name] if isinstance(outputs, dict) else outputs
                if kind != "prediction":
                    column = arrow.to_lists(_BY_CLASS[kind](own))
                else:
                    column = heads[name].decode(
                        own if self.thresholds is None else over_thresholds(own, self.thresholds)
                    )
                found.append(_unpadded(column, heads[name], own, inputs))
        return {score: pa.chunked_array(parts[score], kind).combine_chunks() for score, kind in types.items()}

    def evaluate(self, batches: Iterable[pa.RecordBatch], gpu: int | None = None) -> Evaluation:
        encoded = (self.encoder.encode(self.encoder.read(batch), for_training=False) for batch in self._cut(batches))
        return Evaluation.of(self.network(gpu), self.encoder.heads, encoded, self.thresholds)

    def _cut(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        size = self.model.scoring_rows
        return (batch.slice(start, size) for batch in batches for start in range(0, len(batch), size))


def _unpadded(column: pa.Array, labels: Labels, outputs: np.ndarray, inputs: Any) -> pa.Array:
    """Predictions for sequences are cut to the length of the first input that was padded as long as they are."""
    if isinstance(labels, TensorLabels) and labels.tensor.is_ragged:
        for mask in inputs.features_masks.values():
            if mask.shape == outputs.shape[:2]:
                kept = Sequences.of(np.flatnonzero(mask), mask.sum(axis=1))
                return pa.ListArray.from_arrays(kept.offsets, column.flatten().take(kept.values))
    return column
