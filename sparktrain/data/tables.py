"""Rows held in this process, in whatever form, as Arrow batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparktrain.data import vectors
from sparktrain.data.encoder import Encoder
from sparktrain.data.features import VectorFeature
from sparktrain.data.schema import require_columns
from sparktrain.errors import DataError

_ROWS_IN_A_BATCH = 8192


def is_spark_frame(data: Any) -> bool:
    return hasattr(type(data), "mapInArrow")


def local_batches(data: Any, encoder: Encoder, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """The named columns of ``data``. Without names, as in a matrix, it holds the encoder's feature columns in order."""
    given = _by_name(data, encoder)
    require_columns(_column_names(given), columns, "The model's column", "the input")
    arrays = {name: _to_arrow(name, given[name]) for name in columns}
    if len(lengths := {len(array) for array in arrays.values()}) > 1:
        raise DataError(
            f"The input's columns have different lengths: {sorted(lengths)}. Give each a value in every row."
        )
    return (batch for batch in pa.table(arrays).to_batches(_ROWS_IN_A_BATCH) if len(batch))


def _column_names(table: Any) -> list[str]:
    return list(map(str, table.column_names if hasattr(table, "column_names") else table.keys()))


def _by_name(data: Any, encoder: Encoder) -> Any:
    """Something that gives a column for its name."""
    if is_spark_frame(data):
        raise TypeError("This method takes local data. For a Spark DataFrame, call transform(df).")
    if isinstance(data, pa.Table | pa.RecordBatch) or hasattr(data, "columns"):
        return data
    if hasattr(data, "asDict"):  # A Spark Row.
        data = data.asDict()
    if hasattr(data, "to_dict") and set(encoder.feature_columns) <= set(data.keys()):  # One row of a pandas frame.
        data = data.to_dict()
    if isinstance(data, Mapping):
        if not _is_one_row(data, encoder):
            return data
        data = [data]
    if isinstance(data, list | tuple) and data and (isinstance(data[0], Mapping) or hasattr(data[0], "asDict")):
        rows = [row if isinstance(row, Mapping) else row.asDict() for row in data]
        return {name: [row.get(name) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}
    return _split_matrix(data, encoder)


def _is_one_row(data: Mapping[str, Any], encoder: Encoder) -> bool:
    for feature in encoder.features:
        value = data.get(feature.column)
        if isinstance(feature, VectorFeature) and value is not None and not sparse.issparse(value):
            if hasattr(value, "toArray") or (np.size(value[:1]) == 1 and np.isscalar(next(iter(value)))):
                return True
        elif feature.column in data and (isinstance(value, str) or not hasattr(value, "__len__")):
            return not sparse.issparse(value)
    return False


def _split_matrix(data: Any, encoder: Encoder) -> dict[str, Any]:
    features = encoder.features
    if hasattr(data, "toArray"):  # One Spark Vector.
        data = [data]
    if sparse.issparse(data):
        matrix = sparse.csr_array(data)
    else:
        if not hasattr(data, "__len__") or isinstance(data, str):
            raise TypeError(f"The input must be a pandas or Arrow table, an array, or rows, but it is {data!r:.80}.")
        first = next(iter(data), None)
        is_flat = not hasattr(first, "__len__") or isinstance(first, str)
        is_column = is_flat != isinstance(features[0], VectorFeature) or isinstance(data, pa.Array | pa.ChunkedArray)
        if len(features) == 1 and is_column:
            return {features[0].column: data}
        if not len(data):
            return {feature.column: [] for feature in features}
        matrix = np.atleast_2d(data if isinstance(data, np.ndarray) else np.array(data, dtype=object))
    if len(features) == 1 and isinstance(features[0], VectorFeature):
        return {features[0].column: matrix}

    widths = [feature.width if isinstance(feature, VectorFeature) else 1 for feature in features]
    if matrix.shape[1:] != (sum(widths),):
        raise DataError(
            f"The input's rows have {matrix.shape[1]} values, but the model's training rows have {sum(widths)}, from "
            f"the columns {encoder.feature_columns}. Pass those in that order, or a table with those names."
        )
    columns = {}
    for feature, stop, width in zip(features, np.cumsum(widths), widths, strict=True):
        part = matrix[:, stop - width : stop]
        if not isinstance(feature, VectorFeature):
            part = (part.toarray() if sparse.issparse(part) else part)[:, 0]
        columns[feature.column] = part
    return columns


def _to_arrow(name: str, values: Any) -> pa.Array:
    if sparse.issparse(values):
        rows = sparse.csr_array(values)
        offsets = rows.indptr.astype(np.int32)
        parts = [np.zeros(rows.shape[0], np.int8), np.full(rows.shape[0], rows.shape[1], np.int32)]
        parts += [pa.ListArray.from_arrays(offsets, each) for each in (rows.indices, rows.data)]
        return pa.StructArray.from_arrays(parts, [field.name for field in vectors.VECTOR])
    try:
        if isinstance(values, np.ndarray) and values.ndim > 1:
            flat = pa.array(values.ravel().tolist() if values.dtype == object else values.ravel())
            return pa.FixedSizeListArray.from_arrays(flat, int(np.prod(values.shape[1:])))
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            if hasattr(next((value for value in values if value is not None), None), "toArray"):
                return pa.array([_vector_struct(value) for value in values], vectors.VECTOR)
            values = pa.array(values, from_pandas=True)
    except pa.ArrowException as error:
        raise DataError(f"Column {name!r} mixes values of different types ({error}). Give it one type.") from None
    array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    return array.cast(pa.large_string()) if array.type == pa.string_view() else array


def _vector_struct(vector: Any) -> dict[str, Any] | None:
    if vector is None:
        return None
    if hasattr(vector, "indices"):
        return {"type": 0, "size": vector.size, "indices": vector.indices, "values": vector.values}
    return {"type": 1, "values": vector.toArray()}
