"""Rows held in this process, in whatever form, as Arrow batches."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparktrain.data import arrow
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.schema import require_columns
from sparktrain.data.sql_types import paths
from sparktrain.data.sql_types.maps import MapColumn
from sparktrain.data.values import DictsAs, depth_of, has_vectors, to_arrow
from sparktrain.errors import DataError


def is_spark_frame(data: object) -> bool:
    return hasattr(type(data), "mapInArrow")


def is_pair(data: object) -> bool:
    """Whether it may be features and labels."""
    return isinstance(data, tuple) and len(data) == 2 and hasattr(data[0], "shape")


def local_batches(data: Any, encoder: Encoder, columns: Sequence[str]) -> list[pa.RecordBatch]:
    """The named columns of ``data``. Without names, as in a matrix, it holds the encoder's feature columns in order."""
    given = local_table("The input", data) if is_pair(data) and "label" in columns else _by_name(data, encoder)
    found = _found(given, columns)
    require_columns(_offered(given, found), columns, "The model's column", "the input")
    maps = [feature.column for feature in encoder.features if isinstance(feature, MapColumn)]
    return [batch for batch in _table(found, dict.fromkeys(maps, "map")).to_batches() if len(batch)]


def local_table(name: str, data: Any, columns: Iterable[str] | None = None) -> pa.Table:
    """A table to train on, with just those of ``columns`` that it has. A pair of arrays is "features" and "label".

    The fields of its structs are columns too, under their paths.
    """
    if is_spark_frame(data):
        raise TypeError(f"{name} is a Spark DataFrame. Train on it with ParameterAveragingTrainingMaster.")
    if isinstance(data, tuple) and len(data) == 2:
        features, label = data
        label = np.ravel(label) if getattr(label, "shape", ())[1:] == (1,) else label
        if hasattr(features, "columns"):
            require_columns([*column_names_of(features), "label"], ["label"], "The label column", name)
            data = {**{str(key): features[key] for key in _keys(features)}, "label": label}
        else:
            data = {"features": features, "label": label}
    if not (isinstance(data, Mapping) or hasattr(data, "columns")):
        raise TypeError(
            f"{name} must be a pandas or Arrow table, a dict of arrays, or a pair of features and labels, "
            f"but it is {type(data).__name__}."
        )
    names, wanted = column_names_of(data), None if columns is None else list(columns)
    if wanted is None or len(_found(data, wanted)) < len(set(wanted)):
        wanted = names
    roots = [column if column in names else paths.parts_of(column)[0] for column in wanted]
    require_columns(names, roots, "The column", name)
    table = _table(_found(data, roots), dict.fromkeys(set(roots) - set(wanted), "struct"))
    schema, by_name = paths.with_fields(table.schema), dict(zip(table.column_names, table.columns, strict=True))
    return pa.table([paths.lookup(by_name, field) for field in schema.names], schema=schema)


def _found(given: Any, columns: Iterable[str]) -> dict[str, Any]:
    """Take those of the columns and struct fields that the table has."""
    keys, found = {str(key): key for key in _keys(given)}, {}  # pandas' may be numbers.
    for name in columns:
        root = name if name in keys else next(iter(paths.parts_of(name)), name)
        with suppress(KeyError):
            found[name] = paths.lookup({root: given[keys[root]]}, name)
    return found


def _offered(given: Any, found: Iterable[str]) -> list[str]:
    names = column_names_of(given)
    return names + sorted(set(found) - set(names))


def _table(columns: Mapping[str, Any], dicts_as: Mapping[str, DictsAs]) -> pa.Table:
    arrays = {name: to_arrow(name, values, dicts_as=dicts_as.get(name)) for name, values in columns.items()}
    if len(lengths := {len(array) for array in arrays.values()}) > 1:
        raise DataError(f"The input's columns have different lengths: {sorted(lengths)}. Give each one for every row.")
    fields = [
        pa.field(name, array.type, metadata=arrow.WAS_CATEGORICAL if _is_categorical(columns[name]) else None)
        for name, array in arrays.items()
    ]
    return pa.table(arrays, pa.schema(fields))


def _is_categorical(values: object) -> bool:
    return str(getattr(values, "dtype", "")) == "category" or isinstance(
        getattr(values, "type", None), pa.DictionaryType
    )


def _keys(table: Any) -> list[Hashable]:
    return list(table.column_names if isinstance(table, pa.Table | pa.RecordBatch) else table.keys())


def column_names_of(table: Any) -> list[str]:
    return list(map(str, _keys(table)))


def _by_name(data: Any, encoder: Encoder) -> Any:
    """Something that gives a column for its name."""
    if is_spark_frame(data):
        raise TypeError("This method takes local data. For a Spark DataFrame, call transform(df).")
    if isinstance(data, pa.Table | pa.RecordBatch) or hasattr(data, "columns"):
        return data
    if hasattr(data, "asDict"):  # A Spark Row.
        data = data.asDict()
    if hasattr(data, "to_dict") and len(_found(data, encoder.feature_columns)) == len(encoder.feature_columns):
        data = data.to_dict()  # It is one row of a pandas frame.
    if isinstance(data, Mapping):
        if not _is_one_row(data, encoder):
            return data
        data = [data]
    if isinstance(data, list | tuple) and data and (isinstance(data[0], Mapping) or hasattr(data[0], "asDict")):
        rows = [row if isinstance(row, Mapping) else row.asDict() for row in data]
        return {name: [row.get(name) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}
    return _split_matrix(data, encoder)


def _is_one_row(data: Mapping[str, object], encoder: Encoder) -> bool:
    found = _found(data, encoder.feature_columns)
    given = [(column, found[column.column]) for column in encoder.features if column.column in found]
    if given and all(column.may_be_empty for column, _ in given) and any(_is_empty_list(value) for _, value in given):
        return True
    return any(depth_of(value) <= column.rank for column, value in given) or (
        not given and any(isinstance(value, Mapping) for value in data.values())
    )


def _is_empty_list(value: object) -> bool:
    """An empty pandas or Arrow column is not one: it has no rows."""
    return isinstance(value, list | tuple | np.ndarray) and not len(value) and getattr(value, "ndim", 1) == 1


def _split_matrix(data: Any, encoder: Encoder) -> dict[str, object]:
    features = encoder.features
    if not (hasattr(data, "__len__") or sparse.issparse(data)) or isinstance(data, str):
        raise TypeError(f"The input must be a pandas or Arrow table, an array, or rows, but it is {data!r:.80}.")
    is_column = not sparse.issparse(data) and depth_of(data) in (1, math.inf)
    data = [data] if hasattr(data, "toArray") and len(features) > 1 else data
    if len(features) == 1 and (features[0].rank or is_column):
        return {features[0].column: [data] if depth_of(data) <= features[0].rank else data}
    if sparse.issparse(data):
        matrix = sparse.csr_array(data)
    elif getattr(data, "ndim", 1) == 1 and has_vectors(data):
        matrix = arrow.read_vectors("input", to_arrow("input", data), dtype=np.float64)
    elif not len(data):
        return {feature.column: [] for feature in features}
    else:
        matrix = np.atleast_2d(data if isinstance(data, np.ndarray) else np.array(data, dtype=object))

    widths = [feature.length or 1 for feature in features]
    if matrix.shape[1:] != (sum(widths),):
        raise DataError(
            f"The input's rows have {matrix.shape[1]} values, but the model's training rows have {sum(widths)}, from "
            f"the columns {encoder.feature_columns}. Pass those in that order, or a table with those names."
        )
    columns = {}
    for feature, stop, width in zip(features, np.cumsum(widths), widths, strict=True):
        part = matrix[:, stop - width : stop]
        if not feature.length:
            part = (part.toarray() if sparse.issparse(part) else part)[:, 0]
        columns[feature.column] = part
    return columns
