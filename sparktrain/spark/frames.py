"""A DataFrame's columns as Arrow."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark import RDD
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DataType, TimestampType

from sparktrain.data.tables import is_spark_frame
from sparktrain.spark import jvm


def require_batch_frame(name: str, frame: Any) -> None:
    if not is_spark_frame(frame):
        raise TypeError(
            f"{name} must be a Spark DataFrame, but it is {type(frame).__name__}. Make one with spark.createDataFrame."
        )
    require_classic(frame)
    if frame.isStreaming:
        raise ValueError(f"{name} is a stream, which has no end. Read the data with spark.read.")


def require_classic(frame: DataFrame) -> None:
    if ".connect." in type(frame).__module__:
        raise TypeError("This is a Spark Connect frame, but sparktrain needs a SparkContext. Use a classic session.")


def column(name: str) -> Column:
    """The column of exactly that name, which may hold dots, spaces and backticks."""
    return F.col("`" + name.replace("`", "``") + "`")


def arrow_schema(frame: DataFrame) -> pa.Schema:
    return pa.schema([(field.name, _arrow_type(field.dataType)) for field in frame.schema])


def _arrow_type(kind: DataType) -> pa.DataType:
    if isinstance(kind, TimestampType):
        return pa.timestamp("us", "UTC")
    try:
        return to_arrow_type(kind)
    except (TypeError, AssertionError):  # No encoder takes this, so it is refused by name only if the column is used.
        return pa.struct({kind.simpleString(): pa.null()})


def in_repeatable_order(frame: DataFrame, names: Sequence[str]) -> DataFrame:
    """After a shuffle, a partition's rows come in the order in which they were fetched. Unless sorted, sort them."""
    written, running = jvm.plans(frame)
    last = re.search(r"^[\s:|+-]*(Sort|Re(?:partition|balance)\w*|Join|Aggregate|Deduplicate|Union)\b", written, re.M)
    if not re.search(r"\bExchange\b", running) or (last and last[1] == "Sort"):
        return frame
    nulls = [column(name).isNull() for name in names if frame.schema[name].nullable]  # The hash skips nulls.
    return frame.select([column(name) for name in names]).sortWithinPartitions(F.xxhash64(*map(column, names), *nulls))


def map_to_bytes(
    frame: DataFrame, names: Sequence[str], function: Callable[[Iterator[pa.RecordBatch]], Iterable[Sequence[bytes]]]
) -> RDD[bytes]:
    """Run ``function`` on each partition's batches of the named columns. It yields records, a few at a time."""

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        named = (pa.RecordBatch.from_arrays(batch.columns, list(names)) for batch in batches if batch.num_rows)
        for records in function(named):
            yield pa.record_batch({"record": pa.array(records, pa.binary())})

    # mapInArrow looks its input up by unquoted names, so it gets plain ones.
    selected = frame.select([column(name).alias(f"c{index}") for index, name in enumerate(names)])
    return jvm.binary_rdd(selected.mapInArrow(run, "record binary"))
