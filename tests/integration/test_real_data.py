"""Default options on public tables. The splits are those for which the data's SOURCES.md gives reference scores."""

import os
import re
import runpy

import pandas as pd
import pytest
from support import ROOT, master, run_example, run_python, server_master, wrapper

import sparktrain as st
from sparktrain.paramserver import FTRL

DATA = ROOT.parent / "shared/data"
BENCHMARKS = runpy.run_path(ROOT / "benchmarks/common.py")
FASHION_MNIST = BENCHMARKS["FASHION_MNIST"]
pytestmark = [
    pytest.mark.realdata,
    pytest.mark.skipif(not DATA.is_dir() and not os.environ.get("CI"), reason=f"{DATA} is absent"),
]


def printed_scores(example, path, *arguments):
    output = run_example(example, DATA / path, *arguments)
    return {name: float(value) for name, value in re.findall(r"Test (\w+): ([\d.]+)", output)}


def every_fifth(spark, table):
    return spark.createDataFrame(table[table.index % 5 > 0]), spark.createDataFrame(table[::5])


def split(name):
    rows = pd.read_parquet(DATA / f"tables/{name}.parquet")
    is_test = rows.pop("test")
    return rows[~is_test], rows[is_test]


def test_a_poisson_network_beats_a_glm_on_claims_and_has_the_right_total():
    (train, test), options = split("claims"), {"label": "nclaims", "exposure": "expo"}
    trainer = wrapper(batch_size="auto")
    network, glm = (
        trainer.fit(kind(loss="poisson"), train, **options) for kind in (st.TabularRegressor, st.LinearRegression)
    )
    assert network.evaluate(test)["poisson_deviance"] < glm.evaluate(test)["poisson_deviance"]
    assert network.predict(train).sum() == pytest.approx(train.nclaims.sum(), rel=0.02)


def test_two_quantiles_hold_four_fifths_of_the_diamonds():
    train, test = split("diamonds")
    fitted = wrapper(batch_size="auto").fit(
        st.TabularRegressor(loss="quantile", quantiles=[0.1, 0.9]), train, label="price"
    )
    low, high = fitted.evaluate(test)["coverage"]
    assert 0.77 <= high - low <= 0.83


def test_the_default_network_for_tables_beats_tuned_trees_on_bikes():
    """XGBoost's RMSE is 35.0, tuned as in benchmarks/tree_peers.py."""
    train, test = split("bike_sharing")
    assert wrapper(batch_size="auto").fit(st.TabularRegressor(), train, label="cnt").evaluate(test)["rmse"] < 34


def test_the_adult_example(spark):
    scores = printed_scores("adult.py", "adult")
    assert scores["accuracy"] >= 0.865
    assert scores["AUC"] >= 0.92


def test_the_housing_example(spark):
    assert printed_scores("housing.py", "housing/housing.csv")["RMSE"] < 55_000


@pytest.mark.parametrize("model", [st.LogisticRegression(), st.MLPClassifier()])
def test_a9a_with_test_rows_narrower_than_the_training_rows(spark, tmp_path, model):
    (tmp_path / "narrow").write_text((DATA / "a9a/a9a.t").read_text().replace("123:0", ""))
    train, test = (spark.read.format("libsvm").load(str(path)) for path in (DATA / "a9a/a9a", tmp_path / "narrow"))
    assert (train.first().features.size, test.first().features.size) == (123, 122)
    fitted = master().fit(model, train, validation=test)
    assert fitted.evaluate(test)["accuracy"] == fitted.history[-1]["val_accuracy"] >= 0.845
    assert fitted.transform(test).where("prediction = label").count() >= 0.845 * 16_281


@pytest.mark.parametrize("model", [st.LogisticRegression(), st.MLPClassifier()])
def test_sms_with_hashed_text(spark, model):
    table = pd.read_csv(DATA / "sms/SMSSpamCollection", sep="\t", names=["label", "text"], quoting=3)
    train, test = every_fifth(spark, table)
    assert master().fit(model, train, hash_features=2**18).evaluate(test)["accuracy"] >= 0.97


def test_a9a_through_the_parameter_server_with_fewer_weights_at_a_larger_l1(spark):
    train, test = (spark.read.format("libsvm").load(str(DATA / "a9a" / name)).cache() for name in ("a9a", "a9a.t"))
    assert server_master().fit(st.LogisticRegression(), train).evaluate(test)["auc"] >= 0.90
    fits = [server_master(updater=FTRL(l1=l1)).fit(st.LogisticRegression(), train, epochs=1) for l1 in (0, 10, 100)]
    most, fewer, fewest = (each.sparse_parameters["weights_0"].nnz for each in fits)
    assert most > fewer > fewest > 0


def test_sms_through_the_parameter_server(spark):
    table = pd.read_csv(DATA / "sms/SMSSpamCollection", sep="\t", names=["label", "text"], quoting=3)
    train, test = every_fifth(spark, table)
    assert server_master().fit(st.LogisticRegression(), train, hash_features=2**24).evaluate(test)["auc"] >= 0.985


def test_wine_matches_least_squares(spark):
    train, test = every_fifth(spark, pd.read_csv(DATA / "wine/winequality-red.csv", sep=";"))
    assert master().fit(st.LinearRegression(), train, label="quality").evaluate(test)["rmse"] < 0.645


@pytest.mark.skipif(not FASHION_MNIST.is_dir() and not os.environ.get("CI"), reason=f"{FASHION_MNIST} is absent")
def test_accuracy_holds_with_32_workers():
    """Threads give Spark's model for the same shards and seed, and spare 3,000 tasks."""
    train, test = map(BENCHMARKS["fashion_mnist"], ("train", "t10k"))

    model = st.MLPClassifier(hidden_layer_sizes=[256, 128])
    assert wrapper(num_workers=32, batch_size=64).fit(model, train, epochs=10).evaluate(test)["accuracy"] >= 0.896


SCORE_RAW_TEXT = """
import sys, sparktrain as st
print(st.load(sys.argv[1], trust=True).predict(["See you at lunch?", "WINNER! Call 09061701461 to claim your prize"]))
"""


def test_the_transformer_example_learns_from_raw_text_and_its_saved_model_scores_it(spark, tmp_path):
    assert printed_scores("sms_transformer.py", "sms/SMSSpamCollection", "lora", tmp_path)["auc"] >= 0.99
    offline = {**os.environ, "HF_HOME": str(tmp_path / "nothing"), "HF_HUB_OFFLINE": "1"}
    assert run_python("-c", SCORE_RAW_TEXT, tmp_path, env=offline).stdout.strip() == "['ham' 'spam']"


def test_cross_validation_over_adults_raw_columns_reloads(spark, tmp_path):
    from pyspark.ml.evaluation import BinaryClassificationEvaluator
    from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder

    from sparktrain.ml import SparkTrainClassifier

    raw = runpy.run_path(ROOT / "examples/adult.py")["read_adult"](spark, str(DATA / "adult/adult.data"))
    frame = raw.withColumn("label", (raw.income == ">50K").cast("double")).cache()
    estimator = SparkTrainClassifier(featuresCols=raw.columns[:-1], hiddenLayers=[32], epochs=3, progress=False)
    grid = ParamGridBuilder().addGrid(estimator.learningRate, [1e-7, 3e-3]).build()
    options = {"evaluator": BinaryClassificationEvaluator(), "numFolds": 2, "parallelism": 2, "seed": 0}
    tuned = CrossValidator(estimator=estimator, estimatorParamMaps=grid, **options).fit(frame)
    assert tuned.avgMetrics[0] < 0.8 < 0.90 <= tuned.avgMetrics[1]

    tuned.save(str(tmp_path / "tuned"))
    rows = spark.createDataFrame(raw.head(500), raw.schema)
    before, after = (
        [row.probability[1] for row in each.transform(rows).collect()]
        for each in (tuned, CrossValidatorModel.load(str(tmp_path / "tuned")))
    )
    assert len(before) == 500
    assert after == pytest.approx(before, abs=1e-6)
    frame.unpersist()


def test_a_factorization_of_goodbooks_beats_what_als_reaches():
    """MLlib's ALS reaches 0.850 on centred ratings in benchmarks/recommending.py."""
    rows = pd.read_parquet(DATA / "ratings/goodbooks.parquet")
    trainer, columns = wrapper(batch_size="auto"), {"features": ["user_id", "book_id"], "label": "rating"}
    assert trainer.fit(st.MatrixFactorization(), rows[~rows.test], **columns).evaluate(rows[rows.test])["rmse"] < 0.84
