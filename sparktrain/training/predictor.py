"""The part of a fitted model that scores raw rows, in this process or on an executor."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain.data.encoder import Encoder
from sparktrain.data.labels import Targets
from sparktrain.models.base import Model, Network, Signature
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.state import State


def signature_of(encoder: Encoder) -> Signature:
    if isinstance(encoder.labels, Targets):
        return Signature(encoder.width, target_units=encoder.labels.normalizer.units)
    assert encoder.labels.classes is not None
    return Signature(encoder.width, classes=len(encoder.labels.classes))


@dataclass(frozen=True, eq=False)
class Predictor:
    model: Model
    encoder: Encoder
    state: State

    @cached_property
    def network(self) -> Network:
        return self.state.copy_into(self.model.build(signature_of(self.encoder)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.model, self.encoder, self.state)  # Without the network, whose views pickle as copies.

    def weighted_by(self, column: str | None) -> Predictor:
        return replace(self, encoder=replace(self.encoder, weight_column=column))

    def outputs(self, batches: Iterable[pa.RecordBatch]) -> np.ndarray:
        encoder = self.encoder
        parts = [self.network.forward(encoder.encode_features(encoder.read_features(batch))) for batch in batches]
        return np.concatenate(parts) if parts else np.zeros((0, signature_of(encoder).outputs), np.float32)

    def evaluate(self, batches: Iterable[pa.RecordBatch]) -> Evaluation:
        encoded = (self.encoder.encode(self.encoder.read(batch), for_training=False) for batch in batches)
        return Evaluation.of(self.network, self.encoder.labels, encoded)
