"""``transform`` and ``evaluate`` on a DataFrame."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructField, StructType

from sparktrain.data import vectors
from sparktrain.data.schema import require_like_training
from sparktrain.data.tables import local_batches
from sparktrain.errors import DataError
from sparktrain.models.losses import probabilities
from sparktrain.spark import frames, tasks
from sparktrain.spark.shipping import ship_package
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.predictor import Predictor


def transform(predictor: Predictor, frame: DataFrame, prediction: str, probability: str | None) -> DataFrame:
    """A scalar UDF adds the columns, so the others never pass through Python and Spark can still prune and filter."""
    frames.require_classic(frame)
    require_like_training(predictor.encoder, frames.arrow_schema(frame), "the frame", labelled=False)
    added = [prediction] if probability is None else [prediction, probability]
    taken = [name.lower() for name in frame.columns + added]
    if clashes := [name for name in added if taken.count(name.lower()) > 1]:
        raise DataError(
            f"The frame already has a column {clashes[0]!r}, which transform would add. "
            "Drop or rename it, or pass another prediction_column= or probability_column=."
        )
    ship_package(frame.sparkSession.sparkContext)
    scores = f"scores_{uuid.uuid4().hex}"
    scored = frame.select("*", _scores(predictor, with_probability=probability is not None).alias(scores))
    columns = [F.col(scores)[f"c{index}"].alias(name) for index, name in enumerate(added)]
    return scored.select("*", *columns).drop(scores)


def _scores(predictor: Predictor, *, with_probability: bool) -> Column:
    names = predictor.encoder.feature_columns

    def score(columns: list[Any]) -> pa.StructArray:
        outputs = predictor.outputs(local_batches(dict(zip(names, columns, strict=True)), predictor.encoder, names))
        arrays = [predictor.encoder.labels.decode(outputs)]
        if with_probability:
            arrays.append(vectors.to_lists(probabilities(outputs)))
        return pa.StructArray.from_arrays(arrays, [f"c{index}" for index in range(len(arrays))])

    def on_arrow(*columns: Any) -> Any:
        with tasks.task_threads():
            return score(list(columns))

    def on_pandas(*columns: Any) -> Any:
        return pa.RecordBatch.from_struct_array(on_arrow(*columns)).to_pandas()

    on_arrow.__annotations__ = on_pandas.__annotations__ = {}  # Spark would read them as the kind of UDF.
    example = score([[] for _ in names]).type
    schema = StructType([StructField(field.name, from_arrow_type(field.type, True)) for field in example])
    # Before Spark 4.1, a scalar UDF gets its columns only by way of pandas.
    function = F.arrow_udf(on_arrow, schema) if hasattr(F, "arrow_udf") else F.pandas_udf(on_pandas, schema)  # type: ignore[call-overload]
    return function(*map(frames.column, names))


def evaluate(predictor: Predictor, frame: DataFrame) -> Evaluation:
    frames.require_batch_frame("The data to evaluate", frame)
    require_like_training(predictor.encoder, frames.arrow_schema(frame), "the frame", labelled=True)
    context = frame.sparkSession.sparkContext
    ship_package(context)
    shared = context.broadcast(predictor)
    try:
        with tasks.plain_errors():
            parts = frames.map_to_bytes(frame, predictor.encoder.columns, partial(_evaluate_partition, shared))
            whole = parts.map(pickle.loads).treeAggregate(Evaluation(), _merged, _merged)
    finally:
        shared.destroy()
    if isinstance(whole, DataError):
        raise whole
    return whole


def _evaluate_partition(shared: Any, batches: Iterator[pa.RecordBatch]) -> Iterator[list[bytes]]:
    try:
        with tasks.task_threads():
            outcome = shared.value.evaluate(batches)
    except DataError as error:
        outcome = error
    yield [pickle.dumps(outcome)]


def _merged(one: Any, other: Any) -> Any:
    return next((side for side in (one, other) if isinstance(side, DataError)), None) or one.merge(other)
