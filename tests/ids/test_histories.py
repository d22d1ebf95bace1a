from dataclasses import replace

import graphs
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import special
from shoppers import COLUMNS, events, shelves
from support import Crash, wrapper

import sparktrain as st
from sparktrain.models.history.network import TURN
from sparktrain.models.history.questions import Histories, Questions

NEW = events(100, seed=1)


def fit(rows=None, model=None, options=None, **arguments):
    trainer = wrapper(**{"batch_size": "auto", "threads_per_worker": 1, **(options or {})})
    arguments = {**COLUMNS, "epochs": 6, **arguments}
    return trainer.fit(model or st.HistoryRecommender(rank=16), events() if rows is None else rows, **arguments)


@pytest.fixture(scope="module")
def plain():
    return fit()


@pytest.fixture(scope="module")
def ordered():
    return fit(order="step")


def vectors(table):
    return pd.DataFrame(np.stack(table["vector"].to_pylist()), table["id"].to_pylist())


def network_and_rows(fitted, rows):
    network, encoder, random = (
        fitted.model.build(fitted.signature, dtype=np.float64),
        fitted.encoder,
        np.random.default_rng(0),
    )
    network.attach({table.name: random.normal(0, 0.3, table.values.shape) for table in fitted.state.tables})
    network.flat_parameters = random.normal(0, 0.3, network.flat_parameters.shape)
    batch = pa.RecordBatch.from_pandas(rows.sort_values("user"))
    return network, encoder.encode(encoder.read(batch), for_training=False)


@pytest.mark.parametrize("order", [None, "step"])
def test_the_gradient_matches_finite_differences(order):
    rows = pd.concat([events(9), events(9)[:7]]).assign(w=lambda rows: 1 + rows.step % 2, step=lambda r: r.step // 2)
    model, features = st.HistoryRecommender(rank=4, l2=0, negatives=12), ["user", "item", "shelf"]
    network, minibatch = network_and_rows(fit(rows, model, features=features, order=order, sample_weight="w"), rows)

    def loss():
        network.start_round(np.random.default_rng(1))
        return network.loss_and_gradient(minibatch)[0]

    network.start_round(np.random.default_rng(1))
    by_turn, found = network.loss_and_gradient(minibatch)[1], dict(network.row_gradients)
    for _, gradient in found.values():
        gradient[:, -1] *= 10  # The bias is damped.
    found |= {TURN: (slice(None), by_turn.reshape(4, 4))} if order else {}
    assert found.keys() == network.named_parameters.keys()
    for name, (keys, gradient) in found.items():
        table, sides = network.named_parameters[name], []
        step = np.random.default_rng(2).normal(0, 1e-5, table.shape)
        for sign in (1, -1):
            table += sign * step
            sides.append(loss())
            table -= sign * step
        assert (gradient * step[keys]).sum() == pytest.approx((sides[0] - sides[1]) / 2, rel=1e-4), name


def test_the_sampled_loss_is_close_to_the_softmax_over_all_items(plain):
    """Five events are five folds, so each is asked for from the other four."""
    model = replace(plain.model, negatives=200_000)
    network, rows = network_and_rows(replace(plain, model=model), NEW[NEW.user < 10_003])
    table, losses = network.named_parameters["item"], []
    centre = np.average(table[:, :-1], axis=0, weights=model.catalogue.overall)
    for own in rows.features.ids[0].reshape(-1, 5):
        for asked in own:
            history = (table[own[own != asked], :-1] - centre).sum(axis=0)
            scores = table @ np.r_[4 * history / np.linalg.norm(history), 1]
            losses.append(special.logsumexp(np.delete(scores, own[own != asked])) - scores[asked])
    assert network.score(rows)[1] == pytest.approx(sum(losses), rel=1e-3)


def test_events_of_one_moment_are_asked_for_from_the_earlier_ones_alone():
    log = Histories.sorted(np.array([0, 0, 0, 0, 1]), np.array([9, 1, 5, 5, 5.0]), np.arange(5), np.ones(5))
    questions = Questions.of_next(log)
    assert log.items.tolist() == [1, 2, 3, 0, 4] and questions.asked.tolist() == [0, 1, 1, 2, 3]
    assert questions.given.toarray().tolist() == [[0] * 5, [1, 0, 0, 0, 0], [0.5, 1, 1, 0, 0], [0] * 5]


def test_new_users_get_their_shelf_and_with_an_order_what_comes_next(plain, ordered):
    past, last = NEW[NEW.step < 4], NEW[NEW.step == 4]
    found = plain.recommend(k=3, history=past, exclude=past).merge(last, on="user")
    assert len(found) == 300 and shelves(found.item_x) == shelves(found.item_y)
    assert "user" not in [table.name for table in plain.state.tables]
    with_order, without = (own.evaluate_ranking(last, 1, history=past, exclude=past) for own in (ordered, plain))
    assert with_order["recall"] > 0.9 > 0.7 > without["recall"]
    firsts = [ordered.recommend(history=[f"item {n}"], k=1).item[0] for n in range(60)]
    assert np.mean([first == f"item {n - n % 10 + (n + 1) % 10}" for n, first in enumerate(firsts)]) > 0.8


@pytest.mark.parametrize("name", ["plain", "ordered"])
def test_one_visitor_the_exported_vectors_a_saved_model_and_a_graph_agree(name, request, tmp_path):
    fitted, users = request.getfixturevalue(name), [10_000, 10_001, 10_002]
    history = NEW[NEW.user.isin(users) & (NEW.step <= NEW.user % 5 + 1)].sort_values("step")
    expected = fitted.recommend([*users, 7], 4, history=history, exclude=history)
    fitted.save(tmp_path / "model")
    loaded, session = st.load(tmp_path / "model"), graphs.session_of(fitted, tmp_path, k=4)
    scores = vectors(loaded.embeddings("user", history=history)) @ vectors(loaded.embeddings("item")).T
    lists = [history.item[history.user == user].tolist() for user in [*users, 7]]
    padded = np.array([["no such", *own, *["\N{SYMBOL FOR NULL}"] * (4 - len(own))] for own in lists], object)
    of_graph = graphs.run(session, {"history": padded, "exclude": padded})
    for place, (user, own) in enumerate(expected.groupby("user", sort=False)):
        one = loaded.recommend(history=[*lists[place], "no such"], exclude=lists[place], k=4)
        assert one.item.tolist() == own.item.tolist() == of_graph["items"][place].tolist()
        np.testing.assert_allclose([one.score, of_graph["scores"][place]], [own.score] * 2, atol=1e-4)
        if user in users:
            np.testing.assert_allclose(scores.loc[user].drop(lists[place]).nlargest(4), own.score, atol=1e-4)


def test_someone_with_no_history_gets_what_is_popular_lately():
    days = np.arange(400)
    items = np.where(days > 370, "new hit", np.where(days % 2, "old hit", [f"rare {day % 20}" for day in days]))
    log = pd.DataFrame({"user": days // 4, "item": items, "day": pd.Timestamp("2024") + pd.to_timedelta(days, "D")})
    assert fit(log, order="day", epochs=1).recommend(history=[], k=1).item.tolist() == ["new hit"]
    best = fit(log, epochs=1).recommend(["nobody"], 1, history=log[:0].assign(user=""))
    assert (best.item[0], best.score[0]) == ("old hit", pytest.approx((items == "old hit").mean()))


def test_weights_and_repeats_count(plain):
    def shelf(items, **weights):
        return shelves(weighted.recommend(k=1, history={"user": [1] * len(items), "item": items, **weights}).item)

    weighted = fit(events().assign(w=2.0), sample_weight="w")
    assert shelf(["item 3", "item 25"], w=[9, 1]) == [0] and shelf(["item 3", "item 25"], w=[0, 1]) == [2]
    assert shelf(["item 3", *["item 25"] * 4]) == [2]


def test_a_new_item_is_recommended_by_its_description_also_after_a_warm_start():
    fitted = fit(features=["user", "item", "shelf"])
    stock = {"item": ["item 1", "fresh 45", "fresh 25", "item 31"], "shelf": ["shelf 0", "shelf 4", "shelf 2", None]}
    later = events(seed=2).replace({"shelf 0": "a new shelf"}).replace(r"item (\d)$", r"item 6\1", regex=True)
    for model in (fitted, fit(later, fitted, features=["user", "item", "shelf"], epochs=2)):
        assert model.recommend(history=["item 22", "item 23"], items=stock, k=1).item.tolist() == ["fresh 25"]
        history = {"user": [1], "item": ["fresh 45"]}
        found = model.recommend(history=history, exclude=history, items={k: [*v, v[1]] for k, v in stock.items()})
        assert sorted(found.item) == ["fresh 25", "item 1", "item 31"]
    assert shelves(model.recommend(history=["item 62"], k=3).item) == [6] * 3
    with pytest.raises(st.DataError, match="2 that training lacked, but not the column 'shelf'"):
        fitted.recommend(history=[], items=stock["item"])


@pytest.mark.parametrize("is_factorization", [False, True])
def test_items_limit_the_list_and_similar_ones_are_by_cosine(plain, is_factorization):
    fitted = fit(model=st.MatrixFactorization(implicit=True, rank=8)) if is_factorization else plain
    arguments, stock = {} if is_factorization else {"history": events()}, {"item 3", "item 17", "item 58", "unknown"}
    everything = fitted.recommend([3, 4], 60, **arguments)
    expected = everything[everything.item.isin(stock)].groupby("user").head(2)
    found = fitted.recommend([3, 4], 2, items=stock, **arguments)
    assert found.item.tolist() == expected.item.tolist() and found["rank"].tolist() == [1, 2, 1, 2]
    own = vectors(fitted.embeddings("item")).iloc[:, : fitted.config["rank"]]
    own = own.div(np.linalg.norm(own, axis=1), axis=0)
    cosines, similar = (own @ own.loc["item 17"]).drop("item 17").nlargest(3), fitted.similar_items(["x", "item 17"], 3)
    assert similar.similar_item.tolist() == cosines.index.tolist() and shelves(similar.similar_item) == [1] * 3
    np.testing.assert_allclose(similar.score, cosines, atol=1e-5)
    with pytest.raises(st.DataError, match="items has none that the model knows"):
        fitted.recommend([3], items=["unknown"], **arguments)


def test_a_user_with_a_million_events_does_no_harm(ordered):
    steps = np.arange(1_000_000)
    items = np.array([f"item {n}" for n in range(60)], object)[np.random.default_rng(0).integers(60, size=len(steps))]
    fitted = fit(pd.concat([events(), pd.DataFrame({"user": -1, "item": items, "step": steps})]), order="step")
    past, last = NEW[NEW.step < 4], NEW[NEW.step == 4]
    assert fitted.history[0]["examples"] == 2000 + 1024
    assert fitted.evaluate_ranking(last, 1, history=past, exclude=past)["recall"] > 0.85


def test_validation_holds_out_whole_users_and_a_resumed_fit_gives_the_undisturbed_model(tmp_path):
    arguments = {"order": "step", "validation": 0.2, "features": ["user", "item", "shelf"], "epochs": 3}
    with pytest.raises(SystemError):
        fit(options={"callbacks": [Crash(4)], "checkpoint_every": 1}, checkpoint_dir=tmp_path, **arguments)
    resumed, expected = fit(checkpoint_dir=tmp_path, resume=True, **arguments), fit(**arguments)
    assert resumed.flat_parameters.tobytes() == expected.flat_parameters.tobytes()
    assert "whole groups of 'user'" in resumed.config["validation"]
    assert resumed.history[-1]["val_loss"] < resumed.history[0]["val_loss"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: fit(features=None), r"needs features=\[user, item\]"),
        (lambda _: fit(label="step"), "Pass label=None"),
        (lambda _: fit(order="shelf"), "order column 'shelf' is .*Cast it"),
        (lambda _: fit(events().replace({"step": {0: np.nan}}), order="step"), "order column 'step' has a null"),
        (lambda _: fit(events().replace({"user": {0: np.nan}})), "user column 'user' has a null"),
        (lambda _: fit(model=st.MatrixFactorization(implicit=True), order="step"), "order is for a HistoryRecommender"),
        (lambda fitted: fitted.recommend([1]), "knows users only by their events"),
        (lambda fitted: fitted.recommend(history=NEW[["user", "item"]]), "'step' is not in history"),
        (lambda fitted: fitted.recommend(["10000"], history=NEW), "Column 'user' is .*string"),
        (lambda fitted: fitted.recommend([1], history=["item 1"]), "Leave users out"),
        (lambda fitted: fitted.recommend(history=[1, 2]), "Column 'item' is int64"),
        (lambda fitted: fitted.predict(NEW), "Call recommend"),
    ],
)
def test_bad_input_is_named(ordered, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(ordered)


@pytest.mark.ecosystem
def test_mlflow_takes_histories(ordered, tmp_path):
    import mlflow

    import sparktrain.mlflow

    sparktrain.mlflow.save_model(ordered, tmp_path / "model")
    visitors = pd.DataFrame({"history": [["item 2", "item 3"], []], "exclude": [["item 2", "item 3"], []]})
    found = mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(visitors, params={"k": 2})
    expected = [ordered.recommend(k=2, **visitor).item.tolist() for visitor in visitors.to_dict("records")]
    assert found["items"].tolist() == expected and expected[0][0] == "item 4"


@pytest.mark.spark
def test_spark_gives_the_local_lists_and_the_estimator_is_saved(spark, tmp_path):
    from sparktrain.ml import SparkTrainHistoryRecommender, SparkTrainHistoryRecommenderModel

    dated = NEW.assign(step=pd.Timestamp("2024") + pd.to_timedelta(NEW.step, "h"))
    frame, stock = spark.createDataFrame(dated), pd.DataFrame({"item": ["item 3", "fresh"], "shelf": "shelf 2"})
    options = {"featuresCols": ["shelf"], "orderCol": "step", "epochs": 2, "averagingFrequency": 99, "numItems": 2}
    SparkTrainHistoryRecommender(excludeHistory=True, **options).fit(frame).save(str(tmp_path / "model"))
    model = SparkTrainHistoryRecommenderModel.load(str(tmp_path / "model"))
    fitted, lists = model.to_local(), {row.user: row.recommendations for row in model.transform(frame).collect()}
    expected = fitted.recommend(k=2, history=dated, exclude=dated).groupby("user").item.agg(list).to_dict()
    assert {user: [pick.item for pick in picks] for user, picks in lists.items()} == expected
    found = fitted.evaluate_ranking(frame, 2, history=frame, items=spark.createDataFrame(stock))
    assert found == pytest.approx(fitted.evaluate_ranking(dated, 2, history=dated, items=stock))
    similar = fitted.similar_items(frame.where("item = 'item 3'"), 2).toPandas()
    pd.testing.assert_frame_equal(similar, fitted.similar_items("item 3", 2), atol=1e-5, check_dtype=False)
