"""Arrow columns of arrays or Spark Vectors as matrices, with no loop over rows."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from sparktrain.data.dataset import Matrix
from sparktrain.data.limits import MAX_WIDTH, server_hint
from sparktrain.errors import DataError, Message, option

# How Spark stores a Vector. Type 0 is sparse; type 1 is dense, and has neither a size nor indices.
VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)

WAS_CATEGORICAL = {b"categorical": b"true"}  # The metadata of a field that was a pandas or Arrow category.


def is_number(kind: pa.DataType) -> bool:
    types = pa.types
    return any(
        f(kind) for f in (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_null)
    )


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_binary(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def is_word_list(kind: pa.DataType) -> bool:
    return is_list(kind) and is_text(kind.value_type)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_vector(kind: pa.DataType) -> bool:
    """Whether the type is a Spark Vector, or an array of numbers that may be nested."""
    if is_list(kind):
        return is_number(kind.value_type) or (is_list(kind.value_type) and is_vector(kind.value_type))
    return pa.types.is_struct(kind) and [field.name for field in kind] == [field.name for field in VECTOR]


def to_float64(array: pa.Array) -> np.ndarray:
    """Numbers of any Arrow type, with NaN for null."""
    return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.Table.from_batches(batches).combine_chunks().to_batches()[0]


def to_lists(array: np.ndarray) -> pa.Array:
    """An Arrow column with a level of lists for each axis after the first."""
    column = pa.array(array.ravel().tolist() if array.dtype == object else array.ravel())
    for axis in range(array.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
        column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), column)
    return column


def from_lists(column: pa.Array) -> np.ndarray:
    """The inverse of ``to_lists``. Lists of unequal length give an array of objects."""
    shape, inner = [len(column)], column
    while is_list(inner.type):
        lengths = pc.list_value_length(inner).to_numpy()
        if len(lengths) and lengths.min() != lengths.max():
            return column.to_numpy(zero_copy_only=False)
        shape.append(lengths.max(initial=0))
        inner = inner.flatten()
    return inner.to_numpy(zero_copy_only=False, writable=True).reshape(shape)


def read_vectors(
    name: str, array: pa.Array, width: int | None = None, dtype: type = np.float32, most: int = MAX_WIDTH
) -> Matrix:
    """A dense matrix or, when any row is sparse, a CSR one.

    Without ``width``, all rows must be equally wide. With it, sparse rows may also be narrower, since
    formats such as LIBSVM take a file's width from the largest index in it.
    """
    _require_rows(name, array)
    if is_list(array.type):
        matrix = _read_lists(name, array, width, dtype)
    elif pc.any(pc.equal(array.field("type"), 0)).as_py():
        matrix = _read_mixed(name, array, width, dtype)
    else:
        matrix = _read_lists(name, array.field("values"), width, dtype)
    if not 0 < matrix.shape[1] <= most:
        cause = f"Column {name!r} has vectors {matrix.shape[1]:,} wide, but the width must be from 1 to {most:,}. "
        remedy = "Hash wider ones into fewer features, with ", option("hash_features"), " or Spark's FeatureHasher."
        raise DataError(Message(cause, *remedy, server_hint(most)))
    return matrix


def read_nullable_vectors(name: str, array: pa.Array, width: int | None, most: int) -> Matrix:
    """``read_vectors``, where a null gives a row of zeros that starts with NaN."""
    if not array.null_count:
        return read_vectors(name, array, width, most=most)
    is_null = array.is_null().to_numpy(zero_copy_only=False)
    given = sparse.csr_array((0, width or 1), dtype=np.float32)
    if not is_null.all():
        given = read_vectors(name, array.drop_null(), width, most=most)
    null = sparse.csr_array(([np.nan], [0], [0, 1]), (1, given.shape[1]), np.float32)
    stacked = np.vstack([given, null.toarray()]) if isinstance(given, np.ndarray) else sparse.vstack([given, null])
    matrix = stacked if isinstance(stacked, np.ndarray) else sparse.csr_array(stacked)
    return matrix[np.where(is_null, given.shape[0], np.cumsum(~is_null) - 1)]


def null_vectors(matrix: Matrix) -> np.ndarray:
    """Which rows ``read_nullable_vectors`` read from a null."""
    if isinstance(matrix, np.ndarray):
        return np.isnan(matrix[:, 0])
    is_null = np.zeros(matrix.shape[0], bool)
    is_null[matrix.indptr.searchsorted(np.flatnonzero(np.isnan(matrix.data)), "right") - 1] = True
    return is_null


def unequal_widths(name: str, one: int, other: int) -> DataError:
    return DataError(
        f"Column {name!r} has vectors of different lengths: {min(one, other)} and {max(one, other)}. "
        "Give every row the same length, or filter out the rows of the wrong length."
    )


def _read_lists(name: str, array: pa.Array, width: int | None, dtype: type) -> np.ndarray:
    rows = len(array)
    while is_list(array.type):
        _require_rows(name, array)  # flatten() would drop null lists.
        lengths = pc.list_value_length(array).to_numpy()
        if len(lengths) and lengths.min() != lengths.max():
            if width is not None and len(array) == rows and not is_list(array.type.value_type):
                raise wrong_width(name, lengths[lengths != width][0], width)
            raise unequal_widths(name, lengths.min(), lengths.max())
        array = array.flatten()
    if width is not None and len(array) != rows * width:
        raise wrong_width(name, len(array) // rows, width)
    return finite_values(name, array, dtype).reshape(rows, len(array) // rows)


def _read_mixed(name: str, array: pa.StructArray, width: int | None, dtype: type) -> sparse.csr_array:
    is_sparse = array.field("type").to_numpy() == 0
    lengths = pc.list_value_length(array.field("values")).to_numpy()
    sizes = np.where(is_sparse, array.field("size").fill_null(0).to_numpy(), lengths)
    if width is None:
        width = int(sizes.max())
        if sizes.min() != width:
            raise unequal_widths(name, sizes.min(), width)
    wrong = np.where(is_sparse, sizes > width, sizes != width)
    if wrong.any():
        raise wrong_width(name, sizes[wrong][0], width)

    indptr = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    indices = array.field("indices").flatten().to_numpy()
    if len(indices) and not 0 <= indices.min() <= indices.max() < width:
        raise DataError(f"Column {name!r} has a sparse vector with an index outside 0 to {width - 1}. Correct it.")
    if not is_sparse.all():
        given, indices = indices, np.arange(indptr[-1], dtype=np.int32) - np.repeat(indptr[:-1], lengths)
        indices[np.repeat(is_sparse, lengths)] = given
    values = finite_values(name, array.field("values").flatten(), dtype)
    matrix = sparse.csr_array((values, indices, indptr), shape=(len(array), width), copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def finite_values(name: str, array: pa.Array, dtype: type) -> np.ndarray:
    if not is_number(array.type):
        raise DataError(f"Column {name!r} must hold vectors of numbers, but they hold {array.type}. Cast them.")
    if array.null_count:
        raise _bad_value(name, "a null")
    exact = array.to_numpy() if pa.types.is_floating(array.type) else to_float64(array)
    with np.errstate(over="ignore"):
        values: np.ndarray = exact.astype(dtype, copy=False)
    if not np.isfinite(values).all():
        if np.isnan(exact).any():
            raise _bad_value(name, "a NaN")
        raise _bad_value(name, "an infinite value" if np.isinf(exact).any() else "a value too large for float32")
    return values


def _require_rows(name: str, array: pa.Array) -> None:
    if array.null_count:
        raise DataError(
            f"Column {name!r} has a null in place of a vector. Fill those rows in, or drop them with dropna."
        )


def _bad_value(name: str, what: str) -> DataError:
    return DataError(f"Column {name!r} has {what} inside a vector. Replace such values, or filter out their rows.")


def wrong_width(name: str, found: int, width: int) -> DataError:
    return DataError(
        f"Column {name!r} has a vector of length {found}, but the model's training rows have length {width}. "
        "Build the vectors in the same way as for training."
    )
