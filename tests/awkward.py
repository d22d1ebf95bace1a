"""A table with awkward values of every column type, and every way to score it."""

import json
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F

import sparktrain as st
from sparktrain.ml import SparkTrainClassifier

COLUMNS = {
    "long code": "4611686018427387904 + id % 20",
    "long id": "-9007199254740993 - id % 7",
    "byte": "tinyint(id % 5 - 128)",
    "float code": "float(id % 3) / 10",
    "double": "case id % 23 when 0 then double('nan') when 1 then -0.0D when 2 then 999999999D else id % 11 / 3 end",
    "decimal": "cast(id % 13 * 1234567890123.45 as decimal(30, 10))",
    "flag": "id % 3 = 0",
    "text": "elt(int(id % 5) + 1, '', ' ', 'NaN', 'null', 'Zoë')",
    "note": "elt(int(id % 4) + 1, 'Call NOW, free!', 'aB3', 'Ab3', 'ok then')",
    "day": "if(id % 31 = 0, date'9999-12-31', date_add(date'2024-02-20', int(id % 30)))",
    "instant": "if(id % 29 = 0, timestamp_seconds(253402214400), timestamp_seconds(1709900000 + id * 3777))",
    "clock": "if(id % 37 = 0, timestamp_ntz'9999-12-30', timestamp_ntz'2024-03-09' + make_interval(0, 0, 0, 0, id))",
    "launch": "timestamp_seconds(1709900000 + id % 3 * 3600)",
    "holiday": "date_add(date'2024-12-24', int(id % 4))",
    "tags": "slice(array('a', 'A', 'b'), 1, int(id % 4))",
}
FEATURES = [*COLUMNS, "grid", "vector"]
ENCODING = {
    "categorical": ["long code", "float code", "launch", "holiday"],
    "hashFeatures": ["long id", "note", "tags"],
}


@contextmanager
def time_zone(spark, zone):
    spark.conf.set("spark.sql.session.timeZone", zone)
    try:
        yield
    finally:
        spark.conf.unset("spark.sql.session.timeZone")


def write_table(spark, path):
    nullable = [f"if(id % 17 = {at}, null, {value}) `{name}`" for at, (name, value) in enumerate(COLUMNS.items())]
    arrays = ["array(array(id % 2, 1), array(3, id % 5)) grid", "array(id % 3, 0.5D) vector"]
    table = spark.range(0, 120, 1, 2).selectExpr("id", *nullable, *arrays, "if(id % 20 < 8, 'yes', 'no') label")
    spark.conf.set("spark.sql.parquet.outputTimestampType", "TIMESTAMP_MICROS")
    table.withColumn("vector", array_to_vector("vector")).write.parquet(path)
    spark.conf.unset("spark.sql.parquet.outputTimestampType")


def local_forms(path):
    """The rows in the order of their ids. None of the forms has been through Spark's own conversions."""
    arrow = pq.read_table(path).sort_by("id").select(FEATURES)
    rows = [{**row, "vector": row["vector"]["values"]} for row in arrow.to_pylist()]
    text = json.dumps(rows, default=lambda value: value.isoformat() if hasattr(value, "isoformat") else float(value))
    frame = pd.DataFrame(rows, dtype=object).astype({"long code": "Int64", "long id": "Int64", "double": float})
    columns = {name: [row[name] for row in rows] for name in FEATURES}
    return {"Arrow": arrow, "rows": rows, "JSON": json.loads(text), "pandas": frame, "columns": columns}


def check_every_path(spark, folder):
    """Gives the local model, and the rows in each form."""
    write_table(spark, str(folder / "rows"))
    table, forms = spark.read.parquet(str(folder / "rows")), local_forms(folder / "rows")
    with time_zone(spark, "GMT+05:30"):
        options = {"hiddenLayers": [], "epochs": 2, "thresholds": [0.7, 0.3], "progress": False}
        stage = SparkTrainClassifier(featuresCols=FEATURES, **ENCODING, **options).fit(table)
    stage.to_local().save(folder / "model")
    local, loaded = stage.to_local(), st.load(folder / "model")

    expected = local.predict_proba(forms["Arrow"])
    labels = np.where(expected[:, 1] > 0.3, "yes", "no").tolist()
    assert labels != np.where(expected[:, 1] > 0.5, "yes", "no").tolist()
    assert expected[:, 1].std() > 0.01
    for name, data in forms.items():
        np.testing.assert_allclose(loaded.predict_proba(data), expected, atol=1e-6, err_msg=name)
        assert loaded.predict(data).tolist() == labels, name
    one_by_one = np.vstack([local.predict_proba(row) for row in forms["JSON"][:20]])
    np.testing.assert_allclose(one_by_one, expected[:20], atol=1e-6)

    for zone, model in (("Asia/Tokyo", stage), ("PST", loaded)):
        with time_zone(spark, zone):
            scored = sorted(model.transform(table).select("id", "probability", "prediction", F.col("label")).collect())
            accuracy = model.evaluate(table)["accuracy"]
        np.testing.assert_allclose([list(row.probability) for row in scored], expected, atol=1e-6, err_msg=zone)
        assert [row.prediction for row in scored] == labels
        assert accuracy == np.mean([row.prediction == row.label for row in scored])
    return local, forms
