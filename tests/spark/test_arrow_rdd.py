"""Ingest reads a frame through Spark's internals, and must see what the frame's own actions would."""

import datetime as dt
import pickle
from decimal import Decimal

import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from sparktrain.spark import arrow_rdd

ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"


@pytest.fixture
def setting(spark):
    names = []
    yield lambda name, value: (names.append(name), spark.conf.set(name, value))
    for name in names:
        spark.conf.unset(name)


def batches(frame, rows=100):
    records = arrow_rdd.map_batches(frame, frame.columns, rows, lambda each: map(pickle.dumps, each))
    return records.map(pickle.loads).collect()


def test_each_type_arrives_with_its_value(spark, setting):
    setting("spark.sql.session.timeZone", "Asia/Tokyo")
    setting("spark.sql.execution.arrow.useLargeVarTypes", "true")
    moment = dt.datetime(2020, 1, 2, 3, tzinfo=dt.timezone.utc)
    row = 2**62 + 1, "é", b"\0", Decimal("1.25"), dt.date(1500, 3, 1), moment, [[1.5], [None]], True
    schema = (
        "`a.b` long, s string, b binary, d decimal(9,2), day date, t timestamp, m array<array<float>>, flag boolean"
    )
    frame = spark.createDataFrame([row, (None,) * len(row)], schema)
    found = pa.Table.from_batches(batches(frame)).to_pylist()
    assert found == [dict(zip(frame.columns, row, strict=True)), dict.fromkeys(frame.columns)]


@pytest.mark.parametrize("shuffles", [False, True])
def test_tasks_see_the_sessions_settings_before_and_after_a_shuffle(spark, setting, shuffles):
    setting("spark.sql.mapKeyDedupPolicy", "LAST_WIN")  # Spark 3.5 reads it in the task, and fails by default.
    frame = spark.range(3, numPartitions=1).select(F.expr("map_values(map(id, 1, id, 2))[0]").alias("last"))
    frame = frame.repartition(2, "last") if shuffles else frame
    assert pa.Table.from_batches(batches(frame))["last"].to_pylist() == [2] * 3
    assert spark.sparkContext.getLocalProperty("spark.sql.mapKeyDedupPolicy") is None


def test_batches_keep_to_the_lower_of_two_limits_and_leave_the_users_alone(spark, setting):
    frame = spark.range(250, numPartitions=1)
    assert list(map(len, batches(frame))) == [100, 100, 50]
    assert spark.conf.get(ROWS) == "10000"
    setting(ROWS, "90")
    assert list(map(len, batches(frame))) == [90, 90, 70]
    assert batches(frame.where("id < 0")) == []
