import pickle

import numpy as np
import pytest
from pyspark.sql import functions as F
from sklearn import metrics
from support import blobs, frame_of, master

import sparktrain as st

X, Y = blobs(300, classes=3, seed=1)


@pytest.fixture(scope="module")
def held_out(spark):
    return frame_of(spark, X, Y, sizes=[200, 0, 100])


@pytest.fixture(scope="module")
def fitted(spark, held_out):
    train = frame_of(spark, *blobs(600, classes=3))
    return master().fit(st.MLPClassifier(hidden_layer_sizes=[16]), train, validation=held_out, epochs=3)


def test_it_learns_and_keeps_a_record(fitted):
    assert [each["epoch"] for each in fitted.history] == [1, 2, 3]
    assert fitted.history[-1]["loss"] < fitted.history[0]["loss"]
    assert fitted.history[-1]["val_accuracy"] > 0.8
    assert sum(each["examples"] for each in fitted.rounds) == 1800
    assert fitted.classes == [0, 1, 2]
    assert "auto" not in [fitted.config[name] for name in ("batch_size", "averaging_frequency", "optimizer")]


def test_transform_evaluate_validation_and_predict_agree(fitted, held_out):
    rows, scores = fitted.transform(held_out).collect(), fitted.evaluate(held_out)
    np.testing.assert_allclose([row.probability for row in rows], fitted.predict_proba(X), atol=1e-6)
    np.testing.assert_array_equal([row.prediction for row in rows], fitted.predict(X))
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(Y, fitted.predict(X)))
    assert scores["loss"] == pytest.approx(metrics.log_loss(Y, fitted.predict_proba(X)))
    for name in ("loss", "accuracy", "auc"):
        assert fitted.history[-1][f"val_{name}"] == pytest.approx(scores[name], rel=1e-6)
        assert fitted.evaluate({"features": X, "label": Y})[name] == pytest.approx(scores[name], rel=1e-6)


def test_evaluate_takes_weights(fitted, held_out):
    scores = fitted.evaluate(held_out.withColumn("w", F.col("label") * 2), sample_weight="w")
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(Y, fitted.predict(X), sample_weight=Y))


def test_transform_keeps_the_other_columns_as_they_are(fitted, held_out):
    frame = held_out.select(F.expr("map(1, 'a')").alias("a.b `c"), "features", F.lit(1).alias("x"), F.lit(2).alias("x"))
    scored = fitted.transform(frame, prediction_column="guess it", probability_column=None)
    assert scored.schema.fields[:-1] == frame.schema.fields
    assert scored.columns[-1] == "guess it"
    assert scored.select(frame["features"], "guess it").count() == 300


def test_scoring_mistakes_are_named(fitted, held_out):
    with pytest.raises(st.DataError, match=r"already has a column 'prediction'.*prediction_column="):
        fitted.transform(fitted.transform(held_out))
    with pytest.raises(st.DataError, match="'features' is not in the frame"):
        fitted.transform(held_out.drop("features"))
    with pytest.raises(st.DataError, match="'features' is string here"):
        fitted.transform(held_out.withColumn("features", F.lit("a")))
    with pytest.raises(st.DataError, match=r"length 2.*length 4"):
        fitted.evaluate(held_out.withColumn("features", F.slice("features", 1, 2)))
    with pytest.raises(st.DataError, match="empty"):
        fitted.evaluate(held_out.limit(0))
    with pytest.raises(TypeError, match="call transform"):
        fitted.predict(held_out)


@pytest.mark.parametrize("scheme", ["", "file:"])
def test_a_saved_model_opens_whole(fitted, tmp_path, scheme):
    path = f"{scheme}{tmp_path}/a folder/model"
    fitted.save(path)
    fitted.save(path, overwrite=True)
    for copy in (st.load(path), st.load(tmp_path / "a folder/model"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(copy.predict_proba(X), fitted.predict_proba(X))
        np.testing.assert_array_equal(copy.state.updater_state, fitted.state.updater_state)
        for name in ("model", "history", "rounds", "config", "classes", "class_balance"):
            assert getattr(copy, name) == getattr(fitted, name)
        assert copy.stats.events == fitted.stats.events
    with pytest.raises(FileExistsError, match="overwrite=True"):
        fitted.save(path)
