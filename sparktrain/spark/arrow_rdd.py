"""A DataFrame's columns as an RDD of Arrow batches.

``mapInArrow`` would start a second pool of Python workers, weigh its batch after every row, and wrap each record that
comes back in a row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark import RDD, SparkContext
from pyspark.serializers import NoOpSerializer
from pyspark.sql import DataFrame

from sparktrain.spark import frames, jvm

_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
_writers: WeakKeyDictionary[SparkContext, dict[int, Any]] = WeakKeyDictionary()  # Sessions, by the rows in a batch.


def map_batches(
    frame: DataFrame, names: Sequence[str], rows: int, function: Callable[[frames.Batches], Iterable[bytes]]
) -> RDD[bytes]:
    """Run ``function`` on each partition's batches of the named columns. A batch has at most that many ``rows``."""
    chosen = frames.renamed_by_position(frame, names)  # A new frame, so that the user's own keeps no finished stages.
    context, session = frame.sparkSession.sparkContext, chosen._jdf.sparkSession()
    java = jvm.classes(context)
    schema = pa.schema(zip(names, frames.arrow_schema(chosen).types, strict=True))
    if 0 < (users := int(session.conf().get(_ROWS))) < rows:
        rows = users
    blank = _writer(context, session, rows).createDataFrame(java("java.util.ArrayList")(), chosen._jdf.schema())
    with _with_settings(context, session):  # Adaptive execution runs the query's earlier stages at once.
        batches = blank.toArrowBatchRdd(chosen._jdf.queryExecution().executedPlan())
    batches = java("org.apache.spark.sql.execution.SQLExecutionRDD")(batches, session.sessionState().conf())

    def run(partition: int, messages: Iterable[bytes]) -> Iterable[bytes]:
        return function(each for each in (pa.ipc.read_record_batch(data, schema) for data in messages) if len(each))

    return jvm.map_to_bytes(RDD(batches.toJavaRDD(), context, NoOpSerializer()), run)


def _writer(context: SparkContext, session: Any, rows: int) -> Any:
    """Spark takes the batches' layout from a session's settings. This one is ours, to leave the user's alone."""
    known = _writers.setdefault(context, {})
    if rows not in known:
        writer = session.newSession()
        writer.conf().set(_ROWS, str(rows))
        writer.conf().set("spark.sql.execution.arrow.useLargeVarTypes", "false")
        known[rows] = writer
    return known[rows]


@contextmanager
def _with_settings(context: SparkContext, session: Any) -> Iterator[None]:
    """Tasks that this thread starts see the session's SQL settings, as those of a DataFrame's action do."""
    before, settings = jvm.local_properties(context), jvm.local_properties(context)
    java = jvm.classes(context)
    settings.putAll(java("scala.collection.JavaConverters").mapAsJavaMap(session.conf().getAll()))
    jvm.adopt_properties(context, settings)
    try:
        yield
    finally:
        jvm.adopt_properties(context, before)
