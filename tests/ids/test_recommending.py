import numpy as np
import pandas as pd
import pytest
from support import ratings, wrapper

import sparktrain as st

ROWS = ratings(6000, users=300, items=400).assign(item=lambda rows: rows["item"] ** 2 // 400 * 2 + rows["item"] % 2)
PAIRS = ROWS[ROWS.label > 3].drop(columns="label")
TRAIN, TEST = PAIRS[500:], pd.concat([PAIRS[:500], PAIRS[:9], pd.DataFrame({"user": ["new", "u1"], "item": [0, 9999]})])
IMPLICIT = st.MatrixFactorization(implicit=True)
OF_PAIRS = {"features": ["user", "item"], "label": None, "epochs": 2}


@pytest.fixture(scope="module")
def implicit():
    return wrapper(batch_size="auto").fit(st.MatrixFactorization(implicit=True), TRAIN, label=None, validation=0.1)


@pytest.fixture(scope="module")
def explicit():
    return wrapper(batch_size=200).fit(st.MatrixFactorization(rank=4), ROWS, epochs=3)


@pytest.mark.parametrize("name", ["implicit", "explicit"])
def test_recommendations_are_the_best_of_a_cross_join(name, request):
    fitted = request.getfixturevalue(name)
    users, items = (fitted.embeddings(each)["id"].to_pandas().rename(each) for each in ("user", "item"))
    assert min(len(users), len(items)) > 256  # More than one block of each.
    every = pd.merge(users, items, how="cross").merge(TRAIN.drop_duplicates(), how="left", indicator=True)
    every = every[every._merge == "left_only"].assign(score=fitted.predict)
    expected = every.sort_values(["user", "score"], ascending=[True, False]).groupby("user").head(7)
    found = fitted.recommend(pd.concat([users, users]).to_frame(), k=7, exclude=TRAIN).sort_values(["user", "rank"])
    assert list(found) == ["user", "item", "rank", "score"] and found["rank"].tolist() == [*range(1, 8)] * len(users)
    np.testing.assert_allclose(found.score, expected.score, atol=1e-4)
    np.testing.assert_allclose(found.score, fitted.predict(found), atol=1e-4)
    assert found.merge(TRAIN).empty


def test_implicit_pairs_teach_a_users_kind(implicit):
    found = implicit.recommend(TRAIN, exclude=TRAIN)
    assert (found.user.str[1:].astype(int) % 2 == found["item"] % 2).mean() > 0.85
    assert np.isfinite(implicit.evaluate(TEST)["loss"]) and "val_loss" in implicit.history[0]


def test_an_unknown_user_gets_the_popular_items_that_are_not_excluded():
    counts, fitted = (
        ROWS["item"].value_counts(),
        wrapper(batch_size=500).fit(IMPLICIT, ROWS[["user", "item"]], **OF_PAIRS),
    )
    found = fitted.recommend("new", k=3, exclude={"user": ["new"], "item": [counts.index[0]]})
    assert counts[found["item"]].tolist() == counts.iloc[1:4].tolist()
    assert found.score.tolist() == pytest.approx((counts.iloc[1:4] / len(ROWS)).tolist())


def test_an_items_popularity_is_its_rows_weight_also_after_a_save_and_a_warm_start(tmp_path):
    weights = np.where(ROWS["item"] < 10, 0, 1 + ROWS["item"] % 5)  # The commonest items weigh nothing.
    rows = ROWS[["user", "item"]].assign(w=weights)
    wrapper(batch_size=500).fit(IMPLICIT, rows, sample_weight="w", **OF_PAIRS).save(tmp_path)
    first, later = st.load(tmp_path), rows[rows["item"] >= 200].assign(w=1)
    assert (first.recommend(ROWS, k=5)["item"] < 10).mean() < 0.01
    second = wrapper(batch_size=500).fit(first, later, **OF_PAIRS)
    for fitted, seen in ((first, rows), (second, pd.concat([rows, later]))):
        shares, found = seen.groupby("item").w.sum() / seen.w.sum(), fitted.recommend("new", k=5)
        assert found.score.tolist() == pytest.approx(shares[found["item"]].tolist())
        assert found.score.tolist() == pytest.approx(shares.nlargest(5).tolist())


def test_an_unknown_user_gets_the_best_predicted_ratings_and_not_the_most_rated_items():
    rows = ROWS.assign(label=ROWS.label.where(ROWS["item"] >= 10, 1.0))
    fitted = wrapper(batch_size=200).fit(st.MatrixFactorization(rank=4), rows, epochs=3)
    found, every = fitted.recommend("new", k=5), pd.DataFrame({"user": "new", "item": rows["item"].unique()})
    assert rows["item"].mode()[0] < 10 <= found["item"].min()
    np.testing.assert_allclose(found.score, np.sort(fitted.predict(every))[:-6:-1], atol=1e-4)


@pytest.mark.parametrize("target", [None, "auto", "none", "range_linear"])
def test_the_product_of_two_embeddings_is_the_prediction(target, implicit):
    rows, model = ROWS.assign(label=10 * ROWS.label + ROWS["item"] % 7), st.MatrixFactorization(rank=4)
    fitted = wrapper(batch_size=500).fit(model, rows, epochs=2, normalize_target=target) if target else implicit
    users, items = (fitted.embeddings(each).slice(0, 20).to_pydict() for each in ("user", "item"))
    pairs = pd.merge(pd.DataFrame({"user": users["id"]}), pd.DataFrame({"item": items["id"]}), how="cross")
    products = np.array(users["vector"]) @ np.transpose(items["vector"])
    np.testing.assert_allclose(products.ravel(), fitted.predict(pairs), atol=1e-4)


def test_one_user_none_and_more_places_than_items(explicit):
    assert len(explicit.recommend({"user": "u1"}, k=10**9)) == ROWS["item"].nunique()
    assert explicit.recommend("u1", exclude=ROWS.assign(user="u1")).empty and explicit.recommend([]).empty
    assert explicit.recommend([None, "u1"], k=1, exclude=ROWS[:0]).user.isna().tolist() == [True, False]


def test_spark_gives_the_local_recommendations_and_mllibs_metrics(spark, implicit, monkeypatch):
    from pyspark.mllib.evaluation import RankingMetrics

    monkeypatch.setattr("sparktrain.spark.session.shipping._MOST_BYTES_IN_A_FUNCTION", 1000)  # As for a large model.
    test, train = (spark.createDataFrame(each.astype({"item": "int64"})) for each in (TEST, TRAIN))
    frame, local = implicit.recommend(test, 5, exclude=train), implicit.recommend(TEST, 5, exclude=TRAIN)
    assert frame.dtypes == [("user", "string"), ("item", "int"), ("rank", "int"), ("score", "double")]
    ordered = [each.sort_values(["user", "rank"], ignore_index=True) for each in (frame.toPandas(), local)]
    pd.testing.assert_frame_equal(*ordered, check_dtype=False, atol=1e-5)
    lists = [
        (own["item"].tolist(), TEST["item"][TEST.user == user].unique().tolist()) for user, own in local.groupby("user")
    ]
    mllib = RankingMetrics(spark.sparkContext.parallelize(lists, 1))
    expected = {"ndcg": mllib.ndcgAt(5), "recall": mllib.recallAt(5), "map": mllib.meanAveragePrecisionAt(5)}
    expected["users"] = len(lists)
    assert implicit.evaluate_ranking(test, 5, exclude=train) == pytest.approx(expected) and expected["map"] > 0.01
    assert implicit.evaluate_ranking(TEST, 5, exclude=TRAIN) == pytest.approx(expected)
    with pytest.raises(TypeError, match="Only some of the users, history and exclude"):
        implicit.recommend("u1", exclude=train)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda fitted: fitted.recommend("u1", k=0), "k must be"),
        (lambda fitted: fitted.recommend([7]), "'user' is int64 here"),
        (lambda fitted: fitted.recommend(ROWS[["item"]]), "'user' is not in users"),
        (lambda fitted: fitted.recommend("u1", exclude=ROWS.astype(str)), "'item' is .*string here"),
        (lambda fitted: fitted.evaluate_ranking(ROWS[:0]), "no pairs"),
        (lambda fitted: fitted.embeddings("label"), "which are 'user', 'item'"),
        (lambda _: wrapper().fit(st.MatrixFactorization(), ROWS.assign(x=1)), r"features=\[user, item\]"),
        (lambda _: wrapper().fit(st.MatrixFactorization(), PAIRS, label=None), "implicit=True"),
        (lambda _: wrapper().fit(st.MatrixFactorization(implicit=True), ROWS), "label=None"),
        (lambda _: wrapper().fit(st.LinearRegression(), ROWS[:20], epochs=1).recommend("u1"), "MatrixFactorization"),
        (lambda _: st.MatrixFactorization(rank=0), "rank"),
    ],
)
def test_a_mistake_is_named(explicit, call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(explicit)


def test_a_model_of_pairs_is_saved_trained_further_and_reported(implicit, tmp_path):
    implicit.save(tmp_path / "model")
    loaded = st.load(tmp_path / "model")
    assert loaded.recommend("u1").equals(implicit.recommend("u1"))
    assert 9999 in wrapper().fit(loaded, TEST, label=None, epochs=1).embeddings("item")["id"].to_pylist()
    pytest.importorskip("matplotlib")
    assert "MatrixFactorization" in loaded.report(tmp_path / "page.html", TEST).read_text()


def test_the_estimator_stands_where_als_does(spark, tmp_path):
    from pyspark.ml import Pipeline, PipelineModel
    from pyspark.ml.evaluation import RegressionEvaluator

    from sparktrain.ml import SparkTrainRecommender

    frame = spark.createDataFrame(ratings().rename(columns={"label": "stars", "user": "who"}))
    als = SparkTrainRecommender(userCol="who", ratingCol="stars", rank=4, maxIter=6, regParam=0.02, progress=False)
    Pipeline(stages=[als.setColdStartStrategy("drop").setNumWorkers(1)]).fit(frame).save(str(tmp_path / "model"))
    (model,) = PipelineModel.load(str(tmp_path / "model")).stages
    assert RegressionEvaluator(labelCol="stars").evaluate(model.transform(frame)) < 0.5
    user, item = model.userFactors.first(), model.itemFactors.first()
    assert model.rank == 4 and len(model.history) == 6
    assert np.dot(user.features, item.features) == pytest.approx(model.predict({"who": user.id, "item": item.id}), 1e-5)
    cold = spark.createDataFrame([("new", 1), ("u1", 1)], "person string, item int")
    assert [row.person for row in model.setUserCol("person").transform(cold).collect()] == ["u1"]
    assert np.isnan(model.setColdStartStrategy("nan").transform(cold).first().prediction)
    by_user = {row.person: row.recommendations for row in model.recommendForAllUsers(3).collect()}
    assert [each.item for each in by_user["u1"]] == model.to_local().recommend("u1", 3)["item"].tolist()
    (row,) = model.recommendForItemSubset(cold, 2).collect()
    assert [int(each.person[1:]) % 2 for each in row.recommendations] == [1, 1] and len(by_user) == 120
    pairs = als.setParams(implicitPrefs=True, maxIter=1).fit(frame).to_local()
    assert pairs.model.implicit and pairs.config["sample_weight"]
