"""A DataFrame's columns as Arrow."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DataType, StructField, TimestampType

from sparktrain.data.layouts import ML_ATTRIBUTES
from sparktrain.data.tables import is_spark_frame
from sparktrain.spark.cluster import is_connect

Batches = Iterator[pa.RecordBatch]


def require_batch_frame(name: str, frame: Any) -> None:
    if not is_spark_frame(frame):
        raise TypeError(
            f"{name} must be a Spark DataFrame, but it is {type(frame).__name__}. Make one with spark.createDataFrame."
        )
    if frame.isStreaming:
        raise ValueError(f"{name} is a stream, which has no end. Read the data with spark.read.")


def column(name: str) -> Column:
    """The column of exactly that name, which may hold dots, spaces and backticks."""
    return F.col("`" + name.replace("`", "``") + "`")


def arrow_schema(frame: DataFrame) -> pa.Schema:
    return pa.schema([_arrow_field(field) for field in frame.schema])


def _arrow_field(field: StructField) -> pa.Field:
    layout = field.metadata.get(ML_ATTRIBUTES.decode())
    return pa.field(
        field.name, _arrow_type(field.dataType), metadata={ML_ATTRIBUTES: json.dumps(layout)} if layout else None
    )


def _arrow_type(kind: DataType) -> pa.DataType:
    if isinstance(kind, TimestampType):
        return pa.timestamp("us", "UTC")
    try:
        return to_arrow_type(kind)
    except (TypeError, AssertionError):  # No encoder takes this, so it is refused by name only if the column is used.
        return pa.struct({kind.simpleString(): pa.null()})


def in_repeatable_order(frame: DataFrame, names: Sequence[str]) -> DataFrame:
    """After a shuffle, a partition's rows come in the order in which they were fetched. Unless sorted, sort them."""
    written, running = _plans(frame)
    last = re.search(r"^[\s:|+-]*(Sort|Re(?:partition|balance)\w*|Join|Aggregate|Deduplicate|Union)\b", written, re.M)
    if not re.search(r"\bExchange\b", running) or (last and last[1] == "Sort"):
        return frame
    nulls = [column(name).isNull() for name in names if frame.schema[name].nullable]  # The hash skips nulls.
    return frame.select([column(name) for name in names]).sortWithinPartitions(F.xxhash64(*map(column, names), *nulls))


def address(partition: int) -> bytes:
    """The record that sends the next one to that partition of a shuffle."""
    return struct.pack("!q", partition)


def _plans(frame: Any) -> tuple[str, str]:
    """The query as it was written, and as it will run."""
    if is_connect(frame):
        written, _, rest = frame._explain_string(extended=True).partition("== Optimized Logical Plan ==")
        return written.partition("== Analyzed Logical Plan ==")[2], rest.partition("== Physical Plan ==")[2]
    execution = frame._jdf.queryExecution()
    return execution.analyzed().toString(), execution.executedPlan().toString()


def map_batches(
    frame: DataFrame, names: Sequence[str], function: Callable[[Batches], Iterable[pa.RecordBatch]], schema: str
) -> DataFrame:
    """Run ``function`` on each partition's batches of the named columns."""

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield from function(pa.RecordBatch.from_arrays(each.columns, list(names)) for each in batches if each.num_rows)

    # mapInArrow looks its input up by unquoted names, so it gets plain ones.
    return frame.select([column(name).alias(f"c{index}") for index, name in enumerate(names)]).mapInArrow(run, schema)


def map_to_bytes(
    frame: DataFrame, names: Sequence[str], function: Callable[[Batches], Iterable[Sequence[bytes]]]
) -> DataFrame:
    """``map_batches`` for a function that yields records, a few at a time."""

    def run(batches: Batches) -> Iterator[pa.RecordBatch]:
        return (pa.record_batch({"record": pa.array(records, pa.binary())}) for records in function(batches))

    return map_batches(frame, names, run, "record binary")
