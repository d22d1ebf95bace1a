"""Recommending across the cluster. Each task has all the items' vectors, so nothing is joined with the items."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import DataType, DoubleType, IntegerType, StructField, StructType

from sparktrain.data.encoding.schema import require_columns
from sparktrain.data.shards.scratch import Cipher
from sparktrain.errors import DataError
from sparktrain.inference.recommending.base import NO_PAIRS, Recommender
from sparktrain.metrics import top_k
from sparktrain.spark import frames, tasks
from sparktrain.spark.session.cluster import Shared
from sparktrain.spark.session.detect import cluster_of
from sparktrain.spark.session.shipping import Shipment

_Work = Callable[..., Iterator[list[pa.Array]]]


def spark_type(kind: pa.DataType) -> DataType:
    return from_arrow_type(kind, prefer_timestamp_ntz=True)


def recommend(recommender: Recommender, users: DataFrame | None, history: Any, exclude: DataFrame | None) -> DataFrame:
    distinct = _columns(recommender, history if users is None else users, "history" if users is None else "users")
    types = [distinct.schema[0].dataType, spark_type(recommender.item_type), IntegerType(), DoubleType()]
    found = _mapped(
        recommender, Recommender.recommend, _with_lists(recommender, distinct.distinct(), history, exclude), types
    )
    return found.toDF(*recommender.columns, "rank", "score")


def evaluate(recommender: Recommender, test: DataFrame, history: Any, exclude: DataFrame | None) -> dict[str, float]:
    users = _with_lists(
        recommender, _distinct_items(recommender, test, "the test data").toDF("user", "relevant"), history, exclude
    )
    types: list[DataType] = [DoubleType()] * len(top_k.NAMES)
    found = _mapped(recommender, Recommender.metrics, users.select("user", "history", "excluded", "relevant"), types)
    with tasks.readable_errors():
        (means,) = found.agg(*map(F.avg, found.columns), F.count("*")).collect()
    if not means[-1]:
        raise DataError(NO_PAIRS)
    return dict(zip((*top_k.NAMES, "users"), means, strict=True))


def collected(frame: DataFrame, item: str, others: Sequence[str]) -> pa.Table:
    """Bring a row for each item of the frame to the driver, with those of the other columns that it has."""
    frames.require_batch_frame("items", frame)
    require_columns((schema := frames.arrow_schema(frame)).names, [item], "The model's column", "items")
    names = [item, *(name for name in others if name in schema.names)]
    renamed = frames.renamed_by_position(frame, names)
    renamed = renamed.dropDuplicates(renamed.columns[:1])
    with tasks.readable_errors():
        batches = cluster_of(frame.sparkSession).fold(renamed, renamed.columns, list, operator.add)
    return pa.Table.from_batches(batches).rename_columns(names) if batches else pa.table({item: pa.nulls(0)})


def _columns(recommender: Recommender, frame: DataFrame, name: str, others: Sequence[str] = ()) -> DataFrame:
    """Select the users as "user", and then the other columns, of which the first is the item."""
    frames.require_batch_frame(name, frame)
    recommender.require_users(schema := frames.arrow_schema(frame), name)
    if others:
        recommender.require_items(schema, name)
    chosen = frames.renamed_by_position(frame, [recommender.columns[0], *others])
    return chosen.toDF("user", *(f"c{place}" for place in range(len(others))))


def _distinct_items(recommender: Recommender, pairs: DataFrame, name: str) -> DataFrame:
    pairs = _columns(recommender, pairs, name, [recommender.item.column])
    return pairs.where("c0 is not null").groupBy("user").agg(F.collect_set("c0"))


def _with_lists(recommender: Recommender, users: DataFrame, history: Any, exclude: DataFrame | None) -> DataFrame:
    """Add each user's "history" and "excluded" items. Without any, the column is a null that Arrow can hold."""
    names = recommender.history_columns(None if history is None else frames.arrow_schema(history).names)
    if history is not None:
        events = _columns(recommender, history, "history", names)
        history = events.groupBy("user").agg(F.collect_list(F.struct(*events.columns[1:])))
    excluded = None if exclude is None else _distinct_items(recommender, exclude, "exclude")
    for name, lists in (("history", history), ("excluded", excluded)):
        if lists is None:
            users = users.withColumn(name, F.lit(None).cast("array<string>"))
        else:
            users = users.join(lists.toDF("whose", name), F.col("user").eqNullSafe(F.col("whose")), "left").drop(
                "whose"
            )
    return users


def _mapped(recommender: Recommender, work: _Work, users: DataFrame, types: list[DataType]) -> DataFrame:
    """Run ``work`` on the users, spread over all task slots.

    Few bytes of users are much work, so Spark must not be left to put them all in one partition.
    """
    cluster = cluster_of(users.sparkSession)
    schema = StructType([StructField(f"c{place}", data_type) for place, data_type in enumerate(types)])
    run = partial(_of_partition, Shipment(cluster).for_query(recommender), work, cluster.new_cipher())
    partitions = max(cluster.slots, int(cluster.setting("spark.default.parallelism") or 2))  # More may be starting.
    return users.repartition(partitions).mapInArrow(run, schema)


def _of_partition(shared: Shared[Recommender], work: _Work, cipher: Cipher, batches: Any) -> Iterator[pa.RecordBatch]:
    schemas: list[pa.Schema] = []

    def records() -> Iterator[Any]:
        for batch in batches:
            for columns in work(shared.value, *batch.columns):
                found = pa.record_batch(columns, [f"c{at}" for at in range(len(columns))])
                schemas[:] = [found.schema]
                yield found.serialize().to_pybytes()

    with tasks.task_threads():
        for record in tasks.spooled(records(), cipher):
            yield pa.ipc.read_record_batch(record, schemas[0])
