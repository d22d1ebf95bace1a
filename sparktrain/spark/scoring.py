"""Scoring a DataFrame: new columns beside its rows, or totals over them."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StringType, StructField, StructType

from sparktrain.data.encoding.local_tables import local_batches
from sparktrain.data.encoding.schema import require_columns, require_like_training
from sparktrain.errors import DataError
from sparktrain.inference.predictor import Predictor, Score, Task, Totalling
from sparktrain.spark import frames, tasks, through_pandas
from sparktrain.spark.session.cluster import Refuse, Shared
from sparktrain.spark.session.detect import cluster_of
from sparktrain.spark.session.shipping import Shipment
from sparktrain.training import own_metrics


def transform(predictor: Predictor, frame: DataFrame, names: Mapping[str, str | None]) -> DataFrame:
    """Add a column for each kind of score that has a name: for named labels, a struct with a field for each.

    A scalar UDF adds them, so the other columns never pass through Python. Its value goes through ``explode``, below
    which Spark still moves filters on other columns, but never one on the scores: that would score rows twice, or
    score those that a join drops.
    """
    require_like_training(predictor.encoder, frames.arrow_schema(frame), "the frame", labelled=False)
    types = predictor.types(kind for kind, name in names.items() if name is not None)
    added = {kind: str(names[kind]) for kind, _ in types}
    taken = [name.lower() for name in [*frame.columns, *added.values()]]
    if clashes := [name for name in added.values() if taken.count(name.lower()) > 1]:
        method, options = "transform", "prediction_column= or probability_column="
        method, options = ("explain", "explanation_column=") if "explanation" in added else (method, options)
        raise DataError(
            f"The frame already has a column {clashes[0]!r}, which {method} would add. "
            f"Drop or rename it, or pass another {options}."
        )
    scores = f"scores_{uuid.uuid4().hex}"
    function = _scoring_udf(
        _shipment(predictor, frame).for_query(predictor), frame, predictor.encoder.input_columns, types
    )
    columns = []
    for kind, name in added.items():
        fields = [
            _like_label(F.col(scores)[f"c{index}"], score, predictor, frame).alias(score[1])
            for index, score in enumerate(types)
            if score[0] == kind
        ]
        is_one = predictor.encoder.label_names is None and kind != "explanation"
        columns.append((fields[0] if is_one else F.struct(*fields)).alias(name))
    frame = _row_by_row(frame, predictor.encoder.feature_columns[0])
    return frame.select("*", F.explode_outer(F.array(function)).alias(scores)).select("*", *columns).drop(scores)


def _like_label(column: Column, score: Score, predictor: Predictor, frame: DataFrame) -> Column:
    """Give a predicted class the collation of the frame's label, as Spark compares no strings of two collations."""
    head = predictor.encoder.heads[score[1]] if score[0] == "prediction" else None
    if head and getattr(head, "collation", None) and head.columns[0] in frames.arrow_schema(frame).names:
        kind = frames.renamed_by_position(frame, head.columns).schema[0].dataType
        return column.cast(kind) if isinstance(kind, StringType) else column
    return column


def _row_by_row(frame: DataFrame, name: str) -> DataFrame:
    """Add a filter that keeps every row, if the frame has Vector columns.

    Spark 4.3 fails on them where a UDF directly follows a columnar scan.
    """
    has_vectors = '"type":"udt"' in frame.schema.json()
    column = F.col(*frames.references(frame, [name]))
    return frame.where(column.isNull() | column.isNotNull()) if has_vectors else frame


def _shipment(predictor: Predictor, frame: DataFrame) -> Shipment:
    """Return a shipment that has proved that the executors can load any code of the user's."""
    shipment = Shipment(cluster_of(frame.sparkSession))
    if predictor.model.is_users_code or predictor.model.own_loss:
        shipment.check({"The model": predictor.model.without_weights()})
    if predictor.metrics:
        shipment.check(own_metrics.users_objects(predictor.metrics))
    return shipment


def _scoring_udf(
    shared: Shared[Predictor], frame: DataFrame, names: list[str], types: Mapping[Score, pa.DataType]
) -> Column:
    kinds, fields = list(dict.fromkeys(kind for kind, _ in types)), [f"c{index}" for index in range(len(types))]

    def on_arrow(*columns: pa.Array) -> pa.StructArray:
        predictor = shared.value
        batches = local_batches(dict(zip(names, columns, strict=True)), predictor.encoder, names)
        with tasks.task_threads(predictor.model):
            return pa.StructArray.from_arrays(list(predictor.scores(batches, kinds, tasks.task_gpu()).values()), fields)

    def on_pandas(*columns: object) -> object:
        arrays = map(through_pandas.unpacked, columns, arrow_types)
        return pa.RecordBatch.from_struct_array(on_arrow(*arrays)).to_pandas()

    on_arrow.__annotations__ = on_pandas.__annotations__ = {}  # Spark would read them as the kind of UDF.
    schema = StructType([StructField(*pair) for pair in zip(fields, map(from_arrow_type, types.values()), strict=True)])
    inputs = map(F.col, frames.references(frame, names))
    if hasattr(F, "arrow_udf"):
        return F.arrow_udf(on_arrow, schema)(*inputs)  # type: ignore[call-overload]
    of_frame = frames.arrow_schema(frame)
    arrow_types = [of_frame.field(name).type for name in names]
    return F.pandas_udf(on_pandas, schema)(*map(through_pandas.packed, inputs, arrow_types))  # type: ignore[call-overload]


def total(predictor: Predictor, frame: DataFrame, function: Totalling, *, labelled: bool = True) -> Any:
    """Run the function on each partition, and merge what it returns."""
    frames.require_batch_frame("The data to evaluate", frame)
    require_like_training(predictor.encoder, frames.arrow_schema(frame), "the frame", labelled=labelled)
    columns = predictor.columns(labelled=labelled)
    require_columns(frames.arrow_schema(frame).names, columns, "The by column")
    if labelled and predictor.encoder.query is not None:
        query = frames.references(frame, [predictor.encoder.query])
        frame = frame.repartition(*query).sortWithinPartitions(*query)
    cluster = cluster_of(frame.sparkSession)
    shared = cluster.share(_shipment(predictor, frame).wrap(predictor))
    try:
        with tasks.readable_errors(), cluster.failing_fast() as refuse:
            of_partition = partial(_of_partition, shared, function, refuse)
            whole = cluster.fold(frame, columns, of_partition, _merged)
    finally:
        shared.destroy()
    if isinstance(whole, DataError):
        raise whole
    return function(replace(predictor, model=predictor.model.on_cpu()), [], Task()) if whole is None else whole


def _of_partition(shared: Shared[Predictor], function: Totalling, refuse: Refuse, batches: frames.Batches) -> Any:
    try:
        with tasks.task_threads(shared.value.model):
            return function(shared.value, batches, Task(tasks.task_context().partitionId(), tasks.task_gpu()))
    except DataError as error:
        refuse(error)
        return error


def _merged(one: Any, other: Any) -> Any:
    if one is None or other is None:
        return other if one is None else one
    return one if isinstance(one, DataError) else other if isinstance(other, DataError) else one.merge(other)
