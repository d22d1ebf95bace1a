"""What Spark's own stages record of a column: the names of a Vector's elements, or the value behind each index."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Mapping

import pyarrow as pa

from sparktrain.errors import DataError

ML_ATTRIBUTES = b"ml_attr"  # The key in an Arrow field's metadata, for the JSON that Spark has under that name.


def layouts_of(schema: pa.Schema, columns: Iterable[str]) -> dict[str, pa.Array]:
    """For each of the columns that has such a record, a name for each place. Those without one are null."""
    found = {}
    for column in columns:
        record = json.loads((schema.field(column).metadata or {}).get(ML_ATTRIBUTES, "{}"))
        elements = [each for group in record.get("attrs", {}).values() for each in group]
        names = {each["idx"]: each["name"] for each in elements if "name" in each} or dict(
            enumerate(record.get("vals", []))
        )
        if names:
            found[column] = pa.array([names.get(place) for place in range(max(names) + 1)], pa.string())
    return found


def require_same_layouts(trained: Mapping[str, pa.Array], schema: pa.Schema, frame: str) -> None:
    """A name that has moved is an error. Other names may only be new spellings, and so bring a warning."""
    for column, layout in layouts_of(schema, [name for name in trained if name in schema.names]).items():
        before, now = trained[column].to_pylist(), layout.to_pylist()
        pairs = enumerate(zip(before, now, strict=False))
        changed, shared = [(at, a, b) for at, (a, b) in pairs if a != b and None not in (a, b)], set(before) & set(now)
        moved = [each for each in changed if shared & set(each[1:])]
        if changed:
            place, was, name = (moved or changed)[0]
            message = (
                f"Column {column!r} is not laid out as in training: its metadata in {frame} has {name!r} at index "
                f"{place}, where training had {was!r}. Build it with the same input columns in the same order, and "
                "with the StringIndexer and other stages that were fitted for training."
            )
            if moved:
                raise DataError(message)
            warnings.warn(message, stacklevel=2)
