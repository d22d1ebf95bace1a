import importlib
import zipfile

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from support import blobs, brief_master, frame_of, leftovers, master

import sparktrain as st


@pytest.fixture(scope="module")
def frame(spark):
    return frame_of(spark, *blobs(100), weights=np.ones(100))


@pytest.mark.parametrize("repartition", [True, False])
def test_the_users_query_runs_once(spark, frame, repartition):
    calls = spark.sparkContext.accumulator(0)

    @F.udf("long")
    def counted(label):
        calls.add(1)
        return label

    query = frame.withColumn("label", counted("label")).repartition(2)
    master(repartition=repartition, averaging_frequency=3).fit(
        st.LinearSVC(), query, features="features", validation=0.2, epochs=1
    )
    assert calls.value == 100


def test_a_fit_leaves_nothing_behind_also_when_it_fails(spark, frame):
    class Broken(st.TrainingHook):
        def post_update(self, minibatch, model):
            raise RuntimeError("injected fault")

    class Peek(st.TrainingListener):
        def on_result(self, result):
            self.during = leftovers(spark)

    cached, peek = frame.select("features", "label").cache(), Peek()
    cached.count()
    before = leftovers(spark)
    fitted = brief_master(listeners=[peek]).fit(st.LinearSVC(), cached, validation=cached, epochs=1)
    fitted.evaluate(cached)
    with pytest.raises(st.TrainingError, match="injected fault"):
        master(hooks=[Broken()]).fit(st.LinearSVC(), cached)
    with pytest.raises(st.DataError, match=r"validation rows.*training rows lack"):
        master().fit(st.LinearSVC(), cached, validation=cached.withColumn("label", F.lit(9)))

    kinds = {"rdd" if isinstance(each, int) else each.name[:3] for each in peek.during - before}
    assert kinds == {"rdd", "spa", "shu", "tmp"}
    assert leftovers(spark) <= before
    assert cached.storageLevel.useMemory
    cached.unpersist()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"label": "Labels"}, r"label column 'Labels' is not in the frame\. Did you mean 'label'"),
        ({"features": ["features", "age"]}, r"feature column 'age'.*'features', 'label', 'w'"),
        ({"features": ["features", "label"]}, "'label' is the label"),
        ({"features": []}, "features must be"),
        ({"features": F.col}, "features must be"),
        ({"sample_weight": "weight"}, "sample_weight column 'weight'"),
        ({"sample_weight": "features", "features": "w"}, "weights must be numbers"),
        ({"epochs": 0}, "epochs must be"),
        ({"normalize": "zscore"}, "normalize must be one of"),
        ({"validation": 1.5}, "validation must be"),
        ({"validation": pd.DataFrame()}, "validation, unless it is a fraction"),
    ],
)
def test_bad_arguments_fail_before_any_job(spark, frame, arguments, words):
    spark.sparkContext.setJobGroup("refused", "")
    with pytest.raises((ValueError, TypeError), match=words):
        master().fit(st.LogisticRegression(), frame, **arguments)
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)
    assert not spark.sparkContext.statusTracker().getJobIdsForGroup("refused")


def test_wrong_kinds_of_model_and_frame_are_named(frame):
    with pytest.raises(TypeError, match=r"Pass an instance of it: MLPClassifier\(\)"):
        master().fit(st.MLPClassifier, frame)
    with pytest.raises(TypeError, match=r"spark\.createDataFrame"):
        master().fit(st.MLPClassifier(), pd.DataFrame())
    with pytest.raises(st.DataError, match="'w' is not in the validation frame"):
        master().fit(st.MLPClassifier(), frame, validation=frame.drop("w"))


@pytest.mark.parametrize(
    ("weight", "words"), [("-1.0", "'w' has the value -1"), ("NULL + w", "'w' has a null"), ("0.0", "'w'.*zero")]
)
def test_bad_weights_are_named(frame, weight, words):
    with pytest.raises(st.DataError, match=words):
        master().fit(st.LinearSVC(), frame.withColumn("w", F.expr(weight)), sample_weight="w")


def test_an_empty_validation_frame_is_refused(frame):
    with pytest.raises(st.DataError, match="validation data is empty"):
        master().fit(st.LinearSVC(), frame, validation=frame.where("w < 0"))


@pytest.mark.any_spark
def test_divergence_is_an_error_and_not_a_model(frame):
    trainer = master(optimizer=st.SGD(learning_rate=1e6), averaging_frequency=99, batch_size=2)
    with pytest.raises(st.TrainingError, match="diverged in round 1"):
        trainer.fit(st.LinearRegression(), frame, features="features")


def test_a_worker_still_imports_from_a_zip_file_after_a_fit(spark, frame, tmp_path):
    def value(name):
        return spark.sparkContext.range(2, numSlices=2).map(lambda _: importlib.import_module(name).VALUE).collect()

    with zipfile.ZipFile(tmp_path / "zipped.zip", "w") as archive:
        for number, name in enumerate(["__init__", "early", "late"]):
            archive.writestr(f"zipped/{name}.py", f"VALUE = {number}")
    spark.sparkContext.addPyFile(str(tmp_path / "zipped.zip"))
    assert value("zipped.early") == [1, 1]
    master(averaging_frequency=10**6).fit(st.LogisticRegression(), frame, epochs=1)
    assert value("zipped.late") == [2, 2]
