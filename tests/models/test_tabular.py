import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from support import ROOT, Crash, blobs, wrapper

import sparktrain as st
from sparktrain.data.batch import Layout, Span
from sparktrain.data.heads.classes import ClassLabels
from sparktrain.data.heads.losses.deviances import PoissonDeviance
from sparktrain.data.heads.multi_label import MultiLabels
from sparktrain.data.heads.targets import Targets
from sparktrain.data.shards.survey import Survey
from sparktrain.models.signature import InputShape, Signature
from sparktrain.models.tabular.monotone import Ramps
from sparktrain.models.tabular.recipe import TabularRecipe
from sparktrain.testing import check_gradient

SMALL = {"hidden_layer_sizes": [5, 4], "embedding_size": 3, "ensemble_size": 2}
# A number with a flag, a category, a date's numbers, and a vector that is too wide to embed.
FIELDS = [InputShape("features", "numbers", 264, Layout([Span(1, [1]), Span(0, [3]), Span(2), Span(257)]))]
RAMPS = Ramps.between(np.array([-1, 0, 0.5, 2]), np.arange(3), 0, -1)
HEADS = {
    "two classes": (Signature(FIELDS, ClassLabels.numbered(2)), lambda random: random.integers(2, size=9)),
    "classes": (Signature(FIELDS, ClassLabels.numbered(3)), lambda random: random.integers(3, size=9)),
    "labels": (Signature(FIELDS, MultiLabels(columns=["a", "b"])), lambda random: random.integers(2, size=(9, 2))),
    "targets": (Signature(FIELDS, Targets.unscaled(2)), lambda random: random.normal(size=(9, 2))),
    "counts": (
        Signature(FIELDS, Targets.unscaled(1, PoissonDeviance())),
        lambda random: random.integers(1, 4, size=(9, 2)).astype(float),
    ),
}


def table(rows=600, seed=0):
    """The amount matters only in a narrow band, and the city only with the plan."""
    random = np.random.default_rng(seed)
    amount, city, plan = random.lognormal(size=rows), random.choice(list("abcd"), rows), random.choice(["x", "y"], rows)
    label = ((amount > 0.9) & (amount < 1.5)) ^ ((city < "c") & (plan == "x"))
    age = np.where(random.random(rows) < 0.1, np.nan, random.normal(size=rows))
    return pd.DataFrame({"amount": amount, "city": city, "plan": plan, "age": age, "label": label.astype(int)})


def fit(model=None, rows=None, options=None, **arguments):
    trainer = wrapper(**{"batch_size": "auto", "threads_per_worker": 1, **(options or {})})
    return trainer.fit(model or st.TabularClassifier(**SMALL), table() if rows is None else rows, **arguments)


def network_and_rows(head, **changes):
    random, (signature, labels) = np.random.default_rng(0), HEADS[head]
    x = random.normal(size=(9, 264))
    x[:, 1:5] = np.c_[random.integers(2, size=9), np.eye(3)[random.integers(3, size=9)]]
    rows, model = st.DataSet(x, labels(random), random.random(9) * 2), st.TabularClassifier(**SMALL, dropout=0.2)
    model = model.surveyed(signature, Survey.of(rows[:6], signature.layout, model.numbers_to_sample(signature)))
    model = replace(model, architecture=replace(model.architecture, **changes))
    network = model.build(signature, dtype=np.float64)
    network.flat_parameters = random.normal(0, 0.3, len(network.flat_parameters))
    return network, rows, model.architecture


def loss_and_gradient(network, rows):
    network.start_round(np.random.default_rng(1))
    loss, gradient = network.loss_and_gradient(rows)
    return loss, gradient.copy()


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("shape", [{"networks": 1}, {"ensemble_size": 4}, {"ramps": RAMPS}])
def test_the_gradient_matches_finite_differences_on_dense_and_sparse_rows(head, shape):
    network, rows, _ = network_and_rows(head, label_smoothing=0.0, **shape)
    gradient, random, start = loss_and_gradient(network, rows)[1], np.random.default_rng(2), 0
    for name, view in network.named_parameters.items():
        step, losses = random.normal(0, 1e-6, view.shape), []
        for sign in (1, -1):
            view += sign * step
            losses.append(loss_and_gradient(network, rows)[0])
            view -= sign * step
        found, start = gradient[start : start + view.size] @ step.ravel(), start + view.size
        assert found == pytest.approx((losses[0] - losses[1]) / 2, rel=1e-5) and found, name
    as_sparse = replace(rows, features=sparse.csr_array(rows.features))
    np.testing.assert_allclose(loss_and_gradient(network, as_sparse)[1], gradient, atol=1e-12)


@pytest.mark.parametrize("head", ["two classes", "classes", "labels"])
def test_smoothing_gives_the_gradient_of_the_spread_labels(head):
    (plain, rows, _), smoothed = (network_and_rows(head, label_smoothing=each) for each in (0.0, 0.1))
    classes = range(3 if head == "classes" else 2)
    spread = [loss_and_gradient(plain, replace(rows, labels=np.full_like(rows.labels, each)))[1] for each in classes]
    expected = 0.9 * loss_and_gradient(plain, rows)[1] + 0.1 * np.mean(spread, axis=0)
    np.testing.assert_allclose(loss_and_gradient(smoothed[0], rows)[1], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("head", "link"),
    [
        ("two classes", special.expit),
        ("labels", special.expit),
        ("classes", lambda outputs: special.softmax(outputs, axis=-1)),
        ("targets", np.asarray),
        ("counts", np.exp),
    ],
)
@pytest.mark.parametrize("networks", [1, 2])
def test_a_prediction_is_the_mean_of_the_members_as_the_manual_describes_them(head, link, networks):
    network, rows, shape = network_and_rows(head, networks=networks)
    named, x, vectors = network.named_parameters, rows.features, []
    for values, knots, masses, own in zip(
        x.T[[0, 5, 6]], shape.knots, shape.masses, named["number_embeddings"], strict=True
    ):
        scores = (knots - masses @ knots) / np.sqrt(masses @ (knots - masses @ knots) ** 2)
        at_knots = np.outer(scores / np.sqrt(1 + scores**2 / 9), own[0]) + shape.step_height * own.cumsum(axis=0)
        vectors.append(np.stack([np.interp(values, knots, each - masses @ each) for each in at_knots.T], axis=1))
    flags = named["flag_embeddings"]
    vectors, members = [vectors[0] + x[:, 1:2] @ flags[:1], *vectors[1:], x[:, 2:5] @ flags[1:]], []
    for member, own in enumerate([0, networks - 1]):
        hidden = np.hstack([*(np.hsplit(vector, networks)[own] for vector in vectors), x[:, 7:]])
        for layer in range(3):
            matrix = np.vsplit(named[f"weights_{layer}"], networks)[own] if layer else None
            products = hidden @ matrix * 6 / np.sqrt(hidden.shape[1]) if layer else hidden
            gains, biases, scales = named[f"members_{layer}"][:, member]
            rise = np.clip((products * gains + biases + 2) / 4, 0, 1)
            hidden = (products * gains + biases) * (3 * rise**2 - 2 * rise**3) * scales
        members.append(link(hidden @ named["output_weights"][member] * 4 / np.sqrt(4) + named["output_bias"]))
    np.testing.assert_allclose(link(network.forward(x)), np.mean(members, axis=0), atol=1e-5)


def test_the_defaults_learn_a_band_and_an_interaction_from_a_small_table():
    fitted, test = fit(st.TabularClassifier(), table(1000), {"num_workers": "auto"}), table(seed=1)
    assert fitted.evaluate(test)["accuracy"] > 0.97
    assert [fitted.config[name] for name in ("hidden_layer_sizes", "ensemble_size")] == [[128, 128], 8]
    odd = test[:4].assign(amount=[1e30, -5, None, 1], city=["new", None, "a", "b"])
    assert np.isfinite(fitted.predict_proba(odd)).all() and fitted.predict_proba(test[:0]).shape == (0, 2)


def test_it_holds_out_a_tenth_and_keeps_the_best_epoch_unless_told_otherwise():
    noise = table().assign(label=np.random.default_rng(0).integers(2, size=600))
    model = st.TabularClassifier(hidden_layer_sizes=[32], ensemble_size=1, dropout=0)
    own, given = fit(model, noise, epochs=12), fit(model, noise, epochs=12, validation=noise[:50].assign(age=1.0))
    for fitted, rows in ((own, 540), (given, 600)):
        losses = [each["val_loss"] for each in fitted.history]
        assert fitted.best_epoch == np.argmin(losses) + 1 and fitted.history[0]["examples"] == pytest.approx(
            rows, abs=1
        )
    assert own.best_epoch < 12
    assert given.evaluate(noise[:50].assign(age=1.0))["loss"] == pytest.approx(min(losses), rel=1e-5)
    whole = fit(model, noise, epochs=2, validation=0)
    assert whole.best_epoch is None and whole.history[0]["examples"] == 600
    stopped = fit(model, noise, {"callbacks": [st.EarlyStopping(monitor="loss")]}, epochs=12)
    assert stopped.best_epoch > own.best_epoch


def test_the_epoch_that_a_users_callback_marks_is_returned_also_after_a_resume(tmp_path):
    class MarkFirst(st.Callback):
        def on_epoch_end(self, context):
            if context.epoch == 1:
                context.mark_best()

    def run(*callbacks, **arguments):
        options = {"callbacks": [MarkFirst(), *callbacks], "checkpoint_every": 1, "averaging_frequency": 100}
        return fit(options=options, epochs=5, checkpoint_dir=tmp_path / "run", **arguments)

    with pytest.raises(SystemError):
        run(Crash(3))
    fitted = run(resume=True)
    assert fitted.best_epoch == 1 and fitted.history[-1]["val_loss"] < fitted.history[0]["val_loss"]


def test_one_huge_value_leaves_the_other_knots_apart():
    rows = table().assign(amount=lambda each: np.r_[1e18, -1e18, each.amount[2:]])
    fitted = fit(st.TabularClassifier(), rows, {"num_workers": 1}, normalize="none", validation=0, epochs=20)
    assert fitted.evaluate(table(seed=1))["accuracy"] > 0.9


@pytest.mark.parametrize("model", [st.TabularClassifier(), st.TabularRegressor()])
def test_the_users_check_of_gradients_passes(model):
    assert check_gradient(model, st.DataSet(*blobs(12))) < 0.02


def test_shared_gradients_send_enough_for_its_large_steps():
    fitted = fit(st.TabularClassifier(), options={"training_mode": "shared_gradients"}, epochs=8)
    assert fitted.evaluate(table(seed=1))["loss"] < 0.2


def test_validation_rows_without_weight_are_named():
    with pytest.raises(st.DataError, match=r"validation rows have only weights of zero.*validation=0"):
        fit(rows=table().assign(w=1.0), validation=table(9).assign(w=0.0), sample_weight="w", epochs=1)


def test_dropout_rises_with_the_noise():
    def dropout(rows):
        fitted = fit(st.TabularRegressor(**{**SMALL, "hidden_layer_sizes": [16]}), rows, epochs=25, validation=0)
        return fitted.state.network(fitted.model, fitted.signature).dropout

    rows = table()[["amount"]]
    assert dropout(rows.assign(label=np.log(rows.amount))) == 0
    assert dropout(rows.assign(label=np.random.default_rng(1).normal(size=600))) > 0.2


@pytest.mark.parametrize(
    "rows",
    [
        table(3).assign(label=[0, 1, 1]),
        table()[["city", "label"]],
        table().assign(amount=1.0, age=np.nan),
        table().assign(city=np.arange(600).astype(str), at=pd.date_range("2024-01-01", periods=600, freq="7h")),
        blobs(60, width=300),
        (sparse.csr_array(sparse.eye(60, 900)), np.arange(60) % 2),
    ],
    ids=["three rows", "no numbers", "constants", "ids and times", "wide", "sparse"],
)
@pytest.mark.filterwarnings("ignore")
def test_every_sort_of_table_trains(rows):
    fitted = fit(rows=rows, epochs=2)
    assert fitted.predict_proba(rows[0] if isinstance(rows, tuple) else rows).sum(axis=1) == pytest.approx(1)


def test_the_survey_counts_every_row_whatever_the_workers():
    rows = table(900)
    one, three = (fit(rows=rows, options={"num_workers": each}, epochs=1, validation=0) for each in (1, 3))
    expected = [*rows.city.value_counts().sort_index(), *rows.plan.value_counts().sort_index(), rows.age.isna().sum()]
    assert one.model.architecture.counts.tolist() == three.model.architecture.counts.tolist() == expected
    np.testing.assert_allclose(one.model.architecture.knots, three.model.architecture.knots, atol=1e-5)


def test_a_resumed_fit_gives_the_undisturbed_model_and_refuses_another(tmp_path):
    def run(model=None, *callbacks, **arguments):
        options = {"callbacks": callbacks, "checkpoint_every": 1, "averaging_frequency": 2}
        return fit(model, options=options, epochs=3, checkpoint_dir=tmp_path / "run", **arguments)

    with pytest.raises(SystemError):
        run(None, Crash(6))
    with pytest.raises(ValueError, match="ensemble_size was 2 and is 3"):
        run(st.TabularClassifier(**{**SMALL, "ensemble_size": 3}), resume=True)
    resumed, expected = run(resume=True), fit(options={"averaging_frequency": 2}, epochs=3)
    assert resumed.flat_parameters.tobytes() == expected.flat_parameters.tobytes()
    assert (resumed.history, resumed.best_epoch) == (expected.history, expected.best_epoch)


def test_a_warm_start_on_like_rows_keeps_the_knots_and_a_new_fit_finds_its_own():
    first = fit(epochs=2)
    warm, new = (fit(model, table()[::2], epochs=1).model.architecture.knots for model in (first, first.model))
    assert np.array_equal(warm, first.model.architecture.knots) and not np.array_equal(new, warm)


@pytest.mark.parametrize("name", ["classifier", "regressor"])
def test_format_5_opens_whole(name):
    """The fixtures are never written again."""
    folder = ROOT / "tests/fixtures/format-5"
    model, expected = st.load(folder / name), json.loads((folder / "expected.json").read_text())
    predict = model.predict_proba if model.classes else model.predict
    np.testing.assert_allclose(predict(expected["rows"]), expected[name], rtol=1e-4)


@pytest.mark.parametrize("kind", [st.TabularClassifier, st.TabularRegressor])
@pytest.mark.parametrize(
    "options",
    [{"hidden_layer_sizes": each} for each in ([], 64, "big", [0])]
    + [{"embedding_size": 0}, {"ensemble_size": 1.5}, {"dropout": 1}, {"dropout": "high"}],
)
def test_a_bad_option_is_named(kind, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        kind(**options)


def test_the_rules_move_steadily_from_a_small_tables_to_a_large_ones():
    signature, chosen = Signature.of_numbers(4, ClassLabels.numbered(2)), []
    for rows in (10**5, 250_000, 10**6, 4 * 10**6, 10**9):
        recipe = TabularRecipe(st.TabularClassifier(), SimpleNamespace(rows=rows, workers=2, signature=signature))
        batch = recipe.batch_size()
        chosen.append((batch, recipe.epochs(rows // (2 * batch), batch), recipe.row_optimizer().learning_rate))
    assert chosen == [(256, 8, 0.1), (256, 4, 0.1), (512, 3, 0.077), (1024, 2, 0.06), (1024, 1, 0.03)]


def test_many_workers_on_a_large_table_take_smaller_minibatches_and_no_more_epochs():
    sizes = SimpleNamespace(rows=4 * 10**6, workers=32, signature=Signature.of_numbers(4, ClassLabels.numbered(2)))
    recipe = TabularRecipe(st.TabularClassifier(), sizes)
    assert (recipe.batch_size(), recipe.epochs(4 * 10**6 // (32 * 256), 256)) == (256, 2)


def test_the_gradient_covers_each_networks_own_dropout_and_penalty():
    signature, random = HEADS["targets"][0], np.random.default_rng(0)
    _, rows, shape = network_and_rows("targets", ensemble_size=4, networks=4, tolerated_noise=-1, shrinkage=3.0)
    network = st.TabularRegressor(architecture=shape).build(signature, dtype=np.float64)
    start, step = random.normal(0, [[0.3], [1e-6]], (2, len(network.flat_parameters)))

    def objective(parameters):
        network.flat_parameters = parameters
        return loss_and_gradient(network, rows)[0] + network.penalty()

    change = (objective(start + step) - objective(start - step)) / 2
    network.flat_parameters = start
    assert loss_and_gradient(network, rows)[1] @ step == pytest.approx(change, rel=1e-5) and network.penalty() > 0


def prices(days, rise):
    """Each day has a price level of its own, on top of a rise. ``usual`` tells the season, as last year's prices do."""
    random, day = np.random.default_rng(0), np.repeat(np.arange(days), 1500 // days + 1)
    usual = 100 + 30 * np.cos(2 * np.pi * day / 365) + random.normal(0, 5, len(day))
    label = usual + rise * day / 365 + random.normal(0, 3, days)[day]
    return pd.DataFrame({"day": pd.Timestamp("2022-01-01") + pd.to_timedelta(day, "D"), "usual": usual, "label": label})


def test_less_than_a_year_does_not_pass_a_rise_off_as_a_season():
    rows = prices(400, rise=40)
    past, future = rows[rows.day < "2022-11-15"], rows[rows.day >= "2023-01-01"]
    fitted = fit(st.TabularRegressor(hidden_layer_sizes=[32], ensemble_size=2), past, epochs=20)
    assert 25 < (fitted.predict(future) - future.usual).mean() < 42  # The rise had come to 35, and goes on to 42.


def test_an_odd_last_day_does_not_set_the_level_of_the_future():
    rows = prices(130, rise=0)
    past, future = rows[rows.day < "2022-04-01"], rows[rows.day >= "2022-04-01"].assign(usual=115.0)
    past = past.assign(label=past.label + 30 * (past.day == past.day.max()))
    fitted = fit(st.TabularRegressor(hidden_layer_sizes=[32], ensemble_size=2), past, epochs=20, validation=0)
    assert abs(fitted.predict(future).mean() - 115) < 12


@pytest.mark.parametrize(
    ("rows", "flags", "given", "expected"),
    [
        (9000, 10, {}, (8, 8)),
        (9000, 10, {"ensemble_size": 3}, (3, 3)),
        (9000, 6000, {}, (4, 2)),
        (300_000, 10, {}, (4, 1)),
    ],
)
def test_members_share_weights_where_separate_ones_would_cost_too_much(rows, flags, given, expected):
    signature = Signature([InputShape("features", "sparse", flags, Layout([Span(bag=flags)]))], Targets.unscaled())
    survey = Survey(rows, np.ones(flags), {0: st.DataSet(np.zeros((2, 0)), np.eye(2, 1))})
    chosen = st.TabularRegressor(**given).surveyed(signature, survey).architecture
    assert (chosen.ensemble_size, chosen.networks) == expected


def test_automatic_epochs_end_once_the_fit_only_memorizes_and_the_users_own_do_not():
    noise = table().assign(label=np.random.default_rng(0).integers(2, size=600))
    model = st.TabularClassifier(hidden_layer_sizes=[32], ensemble_size=1, dropout=0)
    automatic, given = fit(model, noise), fit(model, noise, epochs=30)
    assert automatic.config["epochs"] == len(given.history) == 30 > len(automatic.history) >= automatic.best_epoch + 6
    assert automatic.flat_parameters.tobytes() == given.flat_parameters.tobytes()
