"""A fitted model's signature and input example for MLflow. They hold the columns' names, and no value of theirs."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, ParamSchema, ParamSpec, Schema

from sparktrain.data import arrow
from sparktrain.data.columns.base import Column
from sparktrain.data.columns.clock import is_time
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.sql_types.paths import parts_of
from sparktrain.errors import DataError
from sparktrain.inference.recommending.kinds import ByHistory
from sparktrain.inference.trained_model import TrainedModel

_WIDEST_EXAMPLE = 2**18


def signature_of(fitted: TrainedModel, *, probabilities: bool) -> ModelSignature:
    """The columns' names, and the types of the outputs. The model checks its inputs' types itself.

    MLflow's ``double`` refuses Spark's longs, its ``long`` cuts off fractions, its ``datetime`` refuses zones, and its
    ``string`` refuses pandas' categories. Only bytes are declared, which its server then decodes from base64. No
    declaration admits both a matrix of any type and a column of arrays, so a model of one vector declares no input.
    """
    encoder, types = fitted.encoder, fitted.predictor.types(["prediction", *["probability"] * probabilities])
    names: list[Any] = [kind if probabilities else name if encoder.label_names else None for kind, name in types]
    outputs = Schema([ColSpec(_type_of(kind), name) for kind, name in zip(types.values(), names, strict=True)])
    if lone_vector(encoder):
        return ModelSignature(None, outputs)
    binary = {raw.column for raw in encoder.features if getattr(raw, "holds", "") == "bytes" and not raw.rank}
    columns = [ColSpec("binary" if name in binary else AnyType(), name) for name in _nested(encoder, {})]
    return ModelSignature(Schema(columns), outputs)


def of_histories(fitted: TrainedModel) -> ModelSignature:
    """A row is one visitor, with lists of items."""
    inputs = Schema([ColSpec(AnyType(), "history"), ColSpec(AnyType(), "exclude", required=False)])
    items = Array(_type_of(ByHistory(fitted.predictor, 1).item_type))
    outputs = Schema([ColSpec(items, "items"), ColSpec(Array(DataType.double), "scores")])
    return ModelSignature(inputs, outputs, ParamSchema([ParamSpec("k", DataType.long, 10)]))


def _nested(encoder: Encoder, values: dict[str, Any]) -> dict[str, Any]:
    """Make a row of the model's input columns, with each struct field inside its struct."""
    row: dict[str, Any] = {}
    for name in encoder.input_columns:
        *structs, field = parts_of(name) if name in encoder.struct_fields else [name]
        reduce(lambda outer, struct: outer.setdefault(struct, {}), structs, row)[field] = values.get(name)
    return row


def lone_vector(encoder: Encoder) -> Column | None:
    """Such a model is given a bare matrix."""
    first = encoder.features[0]
    return first if len(encoder.input_columns) == 1 and first.length and not encoder.struct_fields else None


def _type_of(kind: pa.DataType) -> Any:
    if arrow.is_list(kind):
        return Array(_type_of(kind.value_type))
    tests = {"string": arrow.is_text, "binary": arrow.is_binary, "boolean": pa.types.is_boolean, "datetime": is_time}
    return next((name for name, holds in {**tests, "long": pa.types.is_integer}.items() if holds(kind)), "double")


def example_of(fitted: TrainedModel) -> pd.DataFrame | dict[str, np.ndarray] | None:
    """One made-up row; or ``None``, if the model takes no row that can be made up, such as an image."""
    encoder = fitted.encoder
    if any(column.length > _WIDEST_EXAMPLE for column in encoder.features):
        return None
    if vector := lone_vector(encoder):
        return {vector.column: np.zeros((1, vector.length), np.float32)}
    values = dict.fromkeys(encoder.input_columns, 1.0) | {column.column: column.example for column in encoder.features}
    try:
        fitted.predict(example := pd.DataFrame([_nested(encoder, values)]))
    except (DataError, TypeError):
        return None
    return example
