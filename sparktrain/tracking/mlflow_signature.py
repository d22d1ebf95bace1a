"""A fitted model's signature and input example for MLflow. Both come from the encoder, and hold no training row."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, Schema, TensorSpec

from sparktrain.data import arrow
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.features.base import Feature
from sparktrain.data.encoding.features.categories import CategoryFeature
from sparktrain.data.encoding.features.clock import is_time
from sparktrain.data.encoding.features.ids import IdFeature
from sparktrain.data.encoding.features.numbers import NumberFeature, VectorFeature
from sparktrain.data.encoding.features.tensors import TensorFeature
from sparktrain.data.encoding.features.times import TimeFeature
from sparktrain.errors import DataError
from sparktrain.inference.trained_model import TrainedModel

_WIDEST_EXAMPLE = 2**18


def signature_of(fitted: TrainedModel, *, probabilities: bool) -> ModelSignature:
    """MLflow's ``double`` refuses Spark's longs, its ``long`` cuts off fractions, and its ``datetime`` refuses zones.

    So numbers and times are of any type to MLflow, and the model checks them itself.
    """
    encoder, types = fitted.encoder, fitted.predictor.types(["prediction", *["probability"] * probabilities])
    names: list[Any] = [kind if probabilities else name if encoder.label_names else None for kind, name in types]
    outputs = Schema([ColSpec(_type_of(kind), name) for kind, name in zip(types.values(), names, strict=True)])
    if vector := _lone_vector(encoder):
        return ModelSignature(Schema([TensorSpec(np.dtype(np.float32), (-1, vector.length), vector.column)]), outputs)
    known = {each.column: "string" for each in encoder.features if getattr(each, "holds_text", False) and not each.rank}
    known |= {
        each.column: "binary" for each in encoder.features if getattr(each, "holds", "") == "bytes" and not each.rank
    }
    return ModelSignature(
        Schema([ColSpec(known.get(name, AnyType()), name) for name in encoder.input_columns]), outputs
    )


def _lone_vector(encoder: Encoder) -> VectorFeature | None:
    """Such a model is given a bare matrix."""
    first = encoder.features[0]
    return first if len(encoder.input_columns) == 1 and isinstance(first, VectorFeature) else None


def _type_of(kind: pa.DataType) -> Any:
    if arrow.is_list(kind):
        return Array(_type_of(kind.value_type))
    tests = {"string": arrow.is_text, "binary": arrow.is_binary, "boolean": pa.types.is_boolean, "datetime": is_time}
    return next((name for name, holds in {**tests, "long": pa.types.is_integer}.items() if holds(kind)), "double")


def example_of(fitted: TrainedModel) -> pd.DataFrame | dict[str, np.ndarray] | None:
    """One row of usual values; or ``None``, if the model takes no row that can be made up, such as an image."""
    encoder = fitted.encoder
    if any(isinstance(each, VectorFeature) and each.length > _WIDEST_EXAMPLE for each in encoder.features):
        return None
    if vector := _lone_vector(encoder):
        return {vector.column: np.zeros((1, vector.length), np.float32)}
    values = dict.fromkeys(encoder.input_columns, 1.0) | {each.column: _usual(each) for each in encoder.features}
    try:
        json.dumps(values)  # As MLflow will. A category may be a decimal, or bytes.
        fitted.predict(example := pd.DataFrame([values]))
    except (DataError, TypeError):
        return None
    return example


def _usual(feature: Feature) -> Any:
    if isinstance(feature, NumberFeature) and feature.fill is not None:
        if isinstance(feature, TimeFeature):
            return str(np.datetime64(int(feature.fill[0]), "D")) + "T12:00:00" * feature.has_clock
        return float(f"{feature.fill[0]:.4g}")
    if isinstance(feature, VectorFeature):
        return [0.0] * feature.length
    if isinstance(feature, TensorFeature):
        return np.zeros(feature.shape, feature.dtype).tolist()
    value: Any = "example" if getattr(feature, "holds_text", False) else 0
    if isinstance(feature, CategoryFeature | IdFeature):
        known: Any = feature.ids_of() if isinstance(feature, IdFeature) else feature.categories
        value = next(iter(known[:2].drop_null().to_pylist()), None)
        value = value.isoformat() if hasattr(value, "isoformat") else value
    return [value] if feature.rank else value
