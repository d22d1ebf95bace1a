import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from support import ROOT, Crash, leftovers, master, ratings, wrapper

import sparktrain as st
from sparktrain.data.batch import Layout, Span
from sparktrain.data.heads.targets import Targets
from sparktrain.data.shards.survey import Survey
from sparktrain.models.signature import Ids, InputShape, Signature
from sparktrain.optim.rows import RowAdaGrad, RowGradient
from sparktrain.training.row_changes import ChangedRows, RowChanges

MODEL = st.MatrixFactorization(rank=4)
OPTIONS = {"batch_size": 100, "averaging_frequency": 10}
IDS, LAYOUT = [Ids("user", np.full(4, 1e9)), Ids("item", np.full(5, 1e9))], Layout([Span(ids=4), Span(ids=5)], True)
SIGNATURE = Signature([InputShape("features", "sparse", 9, LAYOUT, IDS)], Targets.unscaled())
USERS, ITEMS = np.array([1, 1, 2, 3, 1]), np.array([2, 4, 2, 1, 2])


def same(one, other):
    return one.flat_parameters.tobytes() == other.flat_parameters.tobytes()


def test_a_step_is_adagrad_with_one_sum_for_each_row_and_leaves_the_others():
    values, squares, gradient = np.ones((4, 2), "f4"), np.full(4, 2, "f4"), np.array([[1, 2], [3, 4], [1, 1]], "f4")
    summed = RowGradient.of(np.array([3, 1, 3]), gradient, np.arange(3), np.full(3, 0.1, "f4"))[0]
    RowAdaGrad(learning_rate=0.5, prior=1).step(values, squares, summed, 10, 1.0)
    assert squares == pytest.approx([2, 14.5, 2, 8.5])
    expected = [[1, 1], 1 - 0.5 * np.array([3, 4]) / 15.5**0.5, [1, 1], 1 - 0.5 * np.array([2, 3]) / 9.5**0.5]
    np.testing.assert_allclose(values, np.array(expected), rtol=1e-6)


def test_changes_merge_to_their_sum_over_the_root_of_who_touched_the_row():
    def changes(keys, values):
        own = np.array(values, "f4")
        return RowChanges([ChangedRows(np.array(keys, "i4"), own[:, None], own**2, np.ones(len(keys), "u1"))])

    early = pickle.loads(pickle.dumps(changes([1, 5], [1, 2]).merge(changes([5], [3]))))
    total = early.merge(changes([0, 5], [4, 1])).merge(changes([], [])).total
    assert total.keys.tolist() == [0, 1, 5] and total.squares.tolist() == [16, 1, 14]
    assert total.step[:, 0] == pytest.approx([4, 1, 6 / 3**0.5])
    many = changes(range(0, 600_000, 2), np.ones(300_000)).merge(changes(range(1, 700_000, 3), np.ones(233_333)))
    pieces = list(many.in_pieces())
    assert len(pieces) == 3 and np.array_equal(np.vstack([each.step for each in pieces]), many.total.step)


@pytest.mark.parametrize("name", ["ratings", "pairs", "table"])
def test_the_rows_gradients_match_finite_differences(name):
    random, x = np.random.default_rng(0), sparse.csr_array(np.c_[np.eye(4)[USERS], np.eye(5)[ITEMS]])
    rows, l2 = st.DataSet(x, random.normal(size=(5, 1)), np.array([1, 2, 0.5, 1, 3])), 0.3 * (name != "table")
    if name == "table":
        model = st.TabularRegressor(hidden_layer_sizes=[4], embedding_size=3, ensemble_size=2, dropout=0)
        model = model.surveyed(SIGNATURE, Survey.of(rows, LAYOUT, np.arange(0)))
        network = model.build(SIGNATURE, dtype=np.float64)
        network.flat_parameters = random.normal(0, 0.5, len(network.flat_parameters))
    else:
        network = st.MatrixFactorization(rank=2, l2=l2, implicit=name == "pairs", negatives=6).build(SIGNATURE)
    width = 6 if name == "table" else 3  # Each of the two networks has its own three values.
    network.attach(tables := {"user": random.normal(size=(4, width)), "item": random.normal(size=(5, width))})

    def objective():
        network.start_round(np.random.default_rng(1))
        squares = np.square(np.c_[tables["user"][USERS], tables["item"][ITEMS]]).sum(axis=1)
        return network.loss_and_gradient(rows)[0] + l2 / 2 * (squares @ rows.weights) / 5

    objective()
    for table, (keys, gradient) in dict(network.row_gradients).items():
        gradient[:, -1] *= 10 if (name, table) == ("pairs", "item") else 1  # Its bias is damped.
        step, sides = random.normal(0, 1e-5, tables[table].shape), []
        for sign in (1, -1):
            tables[table] += sign * step
            sides.append(objective())
            tables[table] -= sign * step
        assert (gradient * step[keys]).sum() == pytest.approx((sides[0] - sides[1]) / 2, rel=1e-4), table


def test_the_sampled_loss_is_close_to_the_whole_softmax():
    random, x = np.random.default_rng(0), sparse.csr_array(np.c_[np.eye(4)[USERS], np.eye(5)[ITEMS]])
    columns = [IDS[0], Ids("item", np.array([1, 100, 5, 30, 0], "f4"))]
    signature = Signature([InputShape("features", "sparse", 9, LAYOUT, columns)], Targets.unscaled())
    network = st.MatrixFactorization(rank=2, l2=0, implicit=True, negatives=2000).build(signature)
    network.attach({"user": (users := random.normal(size=(4, 3))), "item": (items := random.normal(size=(5, 3)))})
    logs = special.log_softmax(users[:, :-1] @ items[:, :-1].T + items[:, -1], axis=1)
    assert network.score(st.DataSet(x, np.ones((5, 1))))[1] == pytest.approx(-logs[USERS, ITEMS].sum(), rel=0.01)


def test_sixteen_workers_learn_what_one_does():
    test, model = ratings(seed=1), MODEL
    one, many = (wrapper(num_workers=count, batch_size="auto").fit(model, ratings(8000)) for count in (1, 16))
    assert one.evaluate(test)["rmse"] < 0.15 and many.evaluate(test)["rmse"] < 0.15


def test_sixteen_workers_find_factors_of_rank_four():
    random = np.random.default_rng(0)
    user, item = np.divmod(random.permutation(80_000)[:40_000], 200)
    products = (random.normal(size=(400, 4))[user] * random.normal(size=(200, 4))[item]).sum(axis=1)
    rows = pd.DataFrame({"user": user, "item": item, "label": products / 2 + random.normal(0, 0.1, len(user))})
    fitted = wrapper(num_workers=16, batch_size="auto").fit(st.MatrixFactorization(), rows[:32_000])
    assert fitted.evaluate(rows[32_000:])["rmse"] < 0.15


def test_the_tree_allreduce_threads_and_numpy_give_one_model_and_leave_nothing(spark):
    rows, before = ratings(), leftovers(spark)
    frame, arguments = spark.createDataFrame(rows).coalesce(1), {"epochs": 2, "validation": 0.1}
    expected = wrapper(**OPTIONS, kernels="numpy").fit(MODEL, rows, **arguments)
    for exchange in ("tree", "allreduce"):
        fitted = master(**OPTIONS, exchange=exchange).fit(MODEL, frame, **arguments)
        np.testing.assert_allclose(fitted.flat_parameters, expected.flat_parameters, atol=1e-5)
        assert fitted.history[-1]["val_rmse"] == pytest.approx(expected.history[-1]["val_rmse"], rel=1e-4)
    assert leftovers(spark) <= before


def test_counts_of_ids_that_exceed_one_jobs_result_come_in_parts(spark, monkeypatch):
    monkeypatch.setattr("sparktrain.spark.shards.classic._result_limit", lambda *_: 20_000)
    rows = ratings(3000, users=10**6).assign(item=1)
    with pytest.warns(UserWarning, match="looks like a row id"):
        fitted = master(batch_size=3000).fit(st.MatrixFactorization(rank=1), spark.createDataFrame(rows), epochs=1)
    assert set(fitted.embeddings("user")["id"].to_pylist()) == set(rows.user)


def test_only_touched_rows_travel_and_lost_table_files_change_nothing(spark, monkeypatch):
    from sparktrain.spark.session.classic import ClassicCluster

    class Lose(st.Callback):
        def on_round_end(self, context):
            for note in [
                each / "tables/version"
                for each in leftovers(spark)
                if context.round == 2 and "sparktrain-" in str(each)
            ]:
                note.unlink(missing_ok=True)

    class Count(st.TrainingListener):
        def on_result(self, result):
            returned.append(len(result.row_changes["user"].total.keys))

    def watched(cluster, value):
        sent.extend(len(each.keys) for each in (value if isinstance(value, list) else ()) if each.name == "user")
        return share(cluster, value)

    sent, returned, share = [], [], ClassicCluster.share
    monkeypatch.setattr(ClassicCluster, "share", watched)
    rows, options = ratings(2000, users=1500), {"batch_size": 50, "averaging_frequency": 5}
    trainer = master(**options, callbacks=[Lose()], listeners=[Count()])
    fitted = trainer.fit(MODEL, spark.createDataFrame(rows).coalesce(1), epochs=1)
    whole = rows.user.nunique() + 1
    assert sent == [whole, *returned[:2], whole, returned[2]] and max(returned) <= 501 < whole / 2
    np.testing.assert_allclose(
        fitted.flat_parameters, wrapper(**options).fit(MODEL, rows, epochs=1).flat_parameters, atol=1e-5
    )


def test_a_resumed_fit_gives_the_undisturbed_model(tmp_path):
    def run(*callbacks, **arguments):
        trainer = wrapper(**OPTIONS, callbacks=callbacks, checkpoint_every=1)
        return trainer.fit(MODEL, ratings(), epochs=3, checkpoint_dir=tmp_path / "run", **arguments)

    with pytest.raises(SystemError):
        run(Crash(4))
    assert same(run(resume=True), wrapper(**OPTIONS).fit(MODEL, ratings(), epochs=3))


def test_a_model_that_a_callback_took_is_not_changed_by_later_rounds():
    class Take(st.Callback):
        def on_round_end(self, context):
            taken.append((model := context.model(), model.flat_parameters))

    taken = []
    wrapper(**OPTIONS, callbacks=[Take()]).fit(MODEL, ratings(), epochs=2)
    assert all((model.flat_parameters == then).all() for model, then in taken)
    assert len({then.tobytes() for _, then in taken}) == 4


def test_a_hooks_change_to_an_untouched_row_is_kept_and_nan_is_refused():
    class Set(st.TrainingHook):
        def __init__(self, value):
            self.value = value

        def post_update(self, minibatch, model):
            model.named_parameters["user"][:, 0] = self.value

    fitted = wrapper(num_workers=1, hooks=[Set(0.5)], **OPTIONS, train_ratio=0.01).fit(MODEL, ratings(), epochs=1)
    assert fitted.named_parameters["user"][:, 0] == pytest.approx(0.5)
    with pytest.raises(st.DivergenceError) as error:
        wrapper(hooks=[Set(np.nan)], batch_size=4000).fit(MODEL, ratings(), epochs=1)
    assert np.isfinite(error.value.last_good.flat_parameters).all()


def test_the_row_learning_rate_is_the_users_to_set():
    still, longer = (wrapper(**OPTIONS, row_learning_rate=0).fit(MODEL, ratings(), epochs=each) for each in (1, 2))
    assert still.embeddings("user") == longer.embeddings("user") and still.config["row_learning_rate"] == 0
    with pytest.raises(ValueError, match="row_learning_rate"):
        wrapper(row_learning_rate="high")


@pytest.mark.parametrize("name", ["ratings", "pairs", "table"])
def test_format_6_opens_whole(name):
    """The fixtures are never written again."""
    folder = ROOT / "tests/fixtures/format-6"
    model, expected = st.load(folder / name), json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(model.predict(expected["rows"]), expected[name], rtol=1e-4, atol=1e-6)
    assert model.state.tables[0].optimizer_states[0].any()
