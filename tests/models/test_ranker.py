import graphs
import numpy as np
import pandas as pd
import pytest
from queries_to_rank import MODEL, QueryWatcher, searches
from scipy import special
from sklearn.metrics import ndcg_score
from support import Crash, wrapper

import sparktrain as st
from sparktrain.data.heads.relevance import Relevance
from sparktrain.metrics.listwise import Lists


def fit(rows=None, model=MODEL, options=None, **arguments):
    trainer = wrapper(**{"batch_size": 64, "threads_per_worker": 1, **(options or {})})
    return trainer.fit(model, searches() if rows is None else rows, **{"query": "search", "epochs": 4, **arguments})


@pytest.fixture(scope="module")
def fitted():
    return fit()


def by_scikit_learn(rows, scores, weights=None):
    groups = [own for _, own in rows.assign(score=scores).groupby("search") if own.label.nunique() > 1]
    found = [ndcg_score([2**own.label - 1], [own.score], k=10) for own in groups]
    return np.average(found, weights=weights and [own[weights].iloc[0] for own in groups]), len(groups)


def test_the_loss_is_the_mean_divergence_and_its_derivatives_are_true():
    grades, queries = np.array([0, 2, 1, 3, 1, 1, 0, 1]), np.array([5, 5, 5, 9, 2, 2, 4, 4])
    labels, scores = np.c_[grades, queries, queries * 0, queries * 0], np.random.default_rng(0).normal(size=(8, 1))
    loss = Relevance(columns=["label"], query="search").loss
    gains = [2.0 ** grades[queries == query] - 1 for query in (5, 4)]
    chances = [special.softmax(scores[queries == query, 0]) for query in (5, 4)]
    expected = np.mean([special.rel_entr(own / own.sum(), p).sum() for own, p in zip(gains, chances, strict=True)])
    assert loss(scores, labels)[0].mean() == pytest.approx(expected)
    steps = np.eye(8)[:, :, None] * 1e-6
    slopes = [(loss(scores + step, labels)[0] - loss(scores - step, labels)[0]).sum() / 2e-6 for step in steps]
    np.testing.assert_allclose(loss(scores, labels)[1][:, 0], slopes, atol=1e-6)
    assert not loss(scores, labels)[1][3:6].any()


def test_rows_that_tie_share_their_places():
    gains, scores = np.arange(14.0) % 4, np.arange(14) % 3
    lists = Lists(np.array([0]), gains)
    assert lists.dcg(scores) / lists.dcg(gains) == pytest.approx(ndcg_score([gains], [scores], k=10))


def test_it_ranks_new_queries_and_its_ndcg_is_scikit_learns(fitted, monkeypatch):
    test = searches(200, seed=1).assign(weight=lambda rows: rows.search % 3)
    monkeypatch.setattr(st.TabularRanker, "scoring_rows", 7)  # Many queries then span several batches.
    assert fitted.config["features"] == ["price", "brand", "taste"]
    found, (ndcg, queries) = fitted.evaluate(test), by_scikit_learn(test, fitted.predict(test))
    assert (found["ndcg"], found["queries"], found["examples"]) == (pytest.approx(ndcg), queries, len(test))
    assert ndcg > 0.93 > by_scikit_learn(test, -test.price)[0] + 0.05
    weighted = by_scikit_learn(test, fitted.predict(test), "weight")[0]
    assert fitted.evaluate(test, sample_weight="weight")["ndcg"] == pytest.approx(weighted)
    by_taste = fitted.evaluate(test, by="taste")
    assert np.average(by_taste.ndcg, weights=by_taste.queries) == pytest.approx(ndcg)
    assert min(fitted.feature_importance(test).values()) > 0.02
    with pytest.raises(st.DataError, match="'brand' has several values within a query"):
        fitted.evaluate(test, by="brand")


def test_it_is_saved_served_reported_and_trained_on(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    loaded, rows = st.load(tmp_path / "model"), searches(20, seed=1)
    session = graphs.session_of(loaded, tmp_path)
    graphs.assert_scores_alike(fitted, rows.drop(columns="search"), graphs.run(session, graphs.feed(session, rows)))
    assert "ndcg" in loaded.report(tmp_path / "report.html", rows, by="taste").read_text()
    assert wrapper().fit(loaded, searches(seed=2), epochs=1).evaluation["ndcg"] > 0.9


def test_each_minibatch_has_whole_queries_wherever_their_rows_lay():
    rows = searches()
    fitted = fit([rows[::2], rows[1::2]], options={"num_workers": 3, "hooks": [QueryWatcher(rows)]}, epochs=2)
    assert "whole groups of 'search'" in fitted.config["validation"]
    assert fitted.history[0]["examples"] + fitted.evaluation["examples"] == len(rows)


def test_a_huge_query_is_sampled_with_its_few_relevant_rows():
    class Watcher(st.TrainingHook):
        def pre_update(self, minibatch, model):
            assert (len(minibatch), minibatch.labels[:, 0].sum()) == (1024, 3)

    huge = pd.DataFrame({"search": 1, "price": np.arange(50_000) / 7, "label": np.arange(50_000) % 20_000 == 0})
    assert fit(huge, options={"hooks": [Watcher()]}, validation=0, epochs=2).history[0]["examples"] == 1024


def test_queries_of_one_row_do_no_harm(fitted):
    lone = searches(seed=3).assign(search=lambda rows: -1 - np.arange(len(rows)), label=lambda rows: 3 - rows.label)
    test = searches(seed=1)
    assert fit(pd.concat([searches(), lone])).evaluate(test)["ndcg"] > fitted.evaluate(test)["ndcg"] - 0.02


def test_a_resumed_fit_gives_the_undisturbed_model(fitted, tmp_path):
    with pytest.raises(SystemError):
        fit(options={"callbacks": [Crash(5)], "checkpoint_every": 1}, checkpoint_dir=tmp_path)
    assert fit(checkpoint_dir=tmp_path, resume=True).flat_parameters.tobytes() == fitted.flat_parameters.tobytes()


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"query": None}, "ranker needs the column"),
        ({}, {"query": "serch"}, "query column 'serch' is not in"),
        ({}, {"model": st.TabularRegressor()}, "query is for a TabularRanker"),
        ({}, {"options": {"repartition": False}}, "Leave repartition=False out"),
        ({}, {"validation": st.ByTime("price")}, "'price' would hold out only a part of some queries"),
        ({"search": lambda rows: rows.search.where(rows.search != 3)}, {}, "query column 'search' has a null"),
        ({"label": lambda rows: rows.label - 1}, {}, "has the value -1, but a relevance lies from 0 to 31"),
        ({"label": "good"}, {}, "a relevance is a number"),
        ({"w": lambda rows: rows.label + 1}, {"sample_weight": "w"}, "differs between the rows of one query"),
    ],
)
def test_bad_input_is_named(changes, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(searches(40).assign(**changes), **arguments)


@pytest.mark.spark
def test_the_estimator_is_saved_and_spark_gives_the_local_metrics(spark, tmp_path):
    from sparktrain.ml import SparkTrainRanker, SparkTrainRankerModel

    rows = searches()
    frame, options = spark.createDataFrame(rows), {"epochs": 4, "averagingFrequency": 1000, "batchSize": 64}
    ranker = SparkTrainRanker(model=MODEL, queryCol="search", featuresCols=["price", "brand", "taste"], **options)
    ranker.fit(frame).save(str(tmp_path / "model"))
    model = SparkTrainRankerModel.load(str(tmp_path / "model"))
    scored = model.transform(frame).toPandas()
    assert model.getQueryCol() == "search"
    assert model.evaluate(frame)["ndcg"] == pytest.approx(by_scikit_learn(scored, scored.prediction)[0], abs=1e-5)
    assert model.evaluate(frame)["ndcg"] > 0.93
