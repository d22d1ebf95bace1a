from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, metrics
from support import master, server_master, wrapper

import sparktrain as st
from sparktrain.data.heads.losses.kinds import objective_for

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4000, 2))
YEARS, RATE = RANDOM.uniform(0.1, 3, 4000), np.exp(X @ [0.5, -0.3] - 1)
ROWS = pd.DataFrame(X, columns=["a", "b"])
COUNTS, COSTS = RANDOM.poisson(RATE * YEARS), RANDOM.gamma(3, 500 * RATE)


def fit(model, label, epochs=30, **arguments):
    rows = ROWS.assign(label=label, **({"years": YEARS} if "exposure" in arguments else {}))
    return wrapper(batch_size=100).fit(model, rows, epochs=epochs, **arguments), rows


@pytest.mark.parametrize(
    "options",
    [{"loss": each} for each in ("absolute", "huber", "poisson", "gamma", "tweedie")]
    + [{"loss": "quantile", "quantiles": [0.2, 0.7]}],
)
def test_derivatives_match_finite_differences(options):
    loss, width = partial(objective_for(**options), units=np.ones(1)), len(options.get("quantiles", [0]))
    outputs, labels = np.sort(2 * RANDOM.normal(size=(20, width))), RANDOM.gamma(2, size=(20, 1))
    slopes = [
        (loss(outputs + step, labels)[0] - loss(outputs - step, labels)[0]) / 2e-6 for step in np.eye(width) * 1e-6
    ]
    np.testing.assert_allclose(loss(outputs, labels)[1], np.transpose(slopes), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "power", "label"),
    [
        ({"loss": "poisson"}, 1, COUNTS),
        ({"loss": "gamma"}, 2, COSTS),
        ({"loss": "tweedie", "power": 1.3}, 1.3, COSTS * COUNTS),
    ],
)
def test_a_linear_model_is_scikit_learns_glm(options, power, label):
    fitted, rows = fit(st.LinearRegression(**options), label)
    glm = linear_model.TweedieRegressor(power=power, link="log", alpha=0, tol=1e-8).fit(X, label)
    np.testing.assert_allclose(fitted.predict(rows), glm.predict(X), rtol=0.04)
    found, predicted = fitted.evaluate(rows), fitted.predict(rows)
    assert found[f"{options['loss']}_deviance"] == pytest.approx(
        metrics.mean_tweedie_deviance(label, predicted, power=power)
    )
    assert found["mae"] == pytest.approx(np.abs(predicted - label).mean())


def test_with_an_exposure_predictions_are_counts_also_after_saving_and_a_warm_start(tmp_path):
    fitted, rows = fit(st.LinearRegression(loss="poisson"), COUNTS, exposure="years")
    fitted.save(tmp_path)
    loaded = st.load(tmp_path)
    glm = linear_model.PoissonRegressor(alpha=0).fit(X, COUNTS / YEARS, sample_weight=YEARS)
    np.testing.assert_allclose(loaded.predict(rows), glm.predict(X) * YEARS, rtol=0.03)
    assert loaded.evaluate(rows)["loss"] == pytest.approx(metrics.mean_poisson_deviance(COUNTS, loaded.predict(rows)))
    np.testing.assert_allclose(np.exp(loaded.explain(ROWS).sum(axis=1)) * YEARS, loaded.predict(rows), rtol=1e-5)
    assert (loaded.model, loaded.feature_names) == (st.LinearRegression(loss="poisson"), ["a", "b"])
    assert wrapper(batch_size=100).fit(loaded, rows, epochs=1).predict(rows).sum() == pytest.approx(
        COUNTS.sum(), rel=0.02
    )
    with pytest.raises(st.DataError, match="'years' is not in the input"):
        loaded.predict(ROWS)


def test_quantiles_cover_their_share_and_never_cross():
    levels = [0.1, 0.5, 0.52, 0.9]
    fitted, rows = fit(st.MLPRegressor(hidden_layer_sizes=[16], loss="quantile", quantiles=levels), COSTS)
    predicted, found = fitted.predict(rows), fitted.evaluate(rows)
    assert np.diff(fitted.predict(10 * X)).min() >= 0
    assert found["coverage"] == pytest.approx(np.mean(COSTS[:, None] <= predicted, axis=0))
    assert found["coverage"] == pytest.approx(levels, abs=0.02)
    each = [metrics.mean_pinball_loss(COSTS, one, alpha=level) for one, level in zip(predicted.T, levels, strict=True)]
    assert found["pinball_loss"] == pytest.approx(np.mean(each))


@pytest.mark.parametrize("options", [{"loss": "absolute"}, {"loss": "huber", "delta": 0.5}])
def test_a_robust_loss_ignores_wild_targets(options):
    label = 3 * X[:, 0] + 40 * (np.arange(4000) % 10 == 0) * RANDOM.random(4000)
    fitted, rows = fit(st.LinearRegression(**options), label)
    np.testing.assert_allclose(fitted.predict(rows), 3 * X[:, 0], atol=0.15)
    errors = np.abs(fitted.predict(rows) - label)
    expected = errors if options["loss"] == "absolute" else np.where(errors < 0.5, errors**2 / 2, (errors - 0.25) / 2)
    assert fitted.evaluate(rows)["loss"] == pytest.approx(expected.mean())


@pytest.mark.filterwarnings("ignore:Label column .* far from all")
@pytest.mark.parametrize("kind", [st.LinearRegression, st.MLPRegressor, st.TabularRegressor])
@pytest.mark.parametrize("options", [{"loss": "huber"}, {"loss": "absolute"}, {"loss": "quantile", "quantiles": [0.5]}])
def test_wild_targets_set_neither_the_scale_nor_hubers_threshold(kind, options):
    truth = 200 + X @ [30, -20]
    label = (truth + np.random.default_rng(1).normal(0, 5, 4000)) * np.resize([1e7, 100] + [1] * 98, 4000)
    fitted, rows = fit(kind(**options), label, epochs=8)
    assert np.abs(np.ravel(fitted.predict(rows).tolist()) - truth).mean() < 2


@pytest.mark.parametrize("kind", [st.LinearRegression, st.MLPRegressor])
def test_a_robust_loss_still_learns_far_targets_that_a_feature_explains(kind):
    is_far = np.arange(4000) % 25 == 0
    rows = ROWS.assign(is_far=is_far, label=X[:, 0] + 300 * is_far)
    errors = np.abs(wrapper(batch_size=20).fit(kind(loss="absolute"), rows, epochs=8).predict(rows) - rows.label)
    assert errors[is_far].mean() < 15 and errors[~is_far].mean() < 0.1


@pytest.mark.parametrize("kind", [st.MLPRegressor, st.TabularRegressor])
@pytest.mark.parametrize("sign", [1, -1])
def test_quantiles_of_skewed_costs_cover_the_cheap_rows_too(kind, sign, tmp_path):
    levels, logs = [0.1, 0.5, 0.9], X @ [1.5, 1]
    label = sign * np.exp(6 + logs + np.random.default_rng(1).normal(0, 1.5, 4000))
    rows = ROWS.assign(label=label)
    fitted = wrapper(num_workers=1, batch_size="auto").fit(kind(loss="quantile", quantiles=levels), rows, validation=0)
    predicted = np.vstack(fitted.predict(rows))
    assert (label[:, None] <= predicted)[logs < -1.2].mean(axis=0) == pytest.approx(levels, abs=0.06)
    assert np.isfinite(np.vstack(fitted.predict(1e4 * X))).all() and (sign < 0 or predicted.min() >= 0)
    fitted.save(tmp_path)
    np.testing.assert_array_equal(np.vstack(st.load(tmp_path).predict(rows)), predicted)


def test_costs_that_are_mostly_zero_get_no_negative_quantile_until_a_warm_start_shows_some():
    fitted, rows = fit(st.MLPRegressor(loss="quantile", quantiles=[0.1]), COSTS * COUNTS, epochs=5)
    predicted = np.ravel(fitted.predict(rows).tolist())
    assert predicted.min() == 0
    expected = metrics.mean_pinball_loss(rows.label, predicted, alpha=0.1)
    assert fitted.evaluate(rows)["pinball_loss"] == pytest.approx(expected)
    assert np.median(np.vstack(fit(fitted, -COSTS, epochs=5)[0].predict(rows))) < 0


@pytest.mark.parametrize("label", [np.zeros(4000), np.full(4000, 7.0), 1.0 * (X[:, 0] > 0), 1e9 + X[:, 0]])
def test_a_robust_scale_takes_targets_of_few_values_or_a_large_offset(label):
    fitted, rows = fit(st.MLPRegressor(loss="absolute"), label, epochs=5)
    assert np.abs(fitted.predict(rows) - label).mean() < 0.1


def test_an_mlp_predicts_a_rare_classs_rate_on_new_rows():
    random = np.random.default_rng(4)
    x = random.normal(size=(25_000, 42))
    y = random.logistic(size=len(x)) < x[:, 0] - 5.1
    fitted, rate = (
        wrapper(num_workers=1, batch_size="auto").fit(st.MLPClassifier(), (x[:5000], y[:5000])),
        y[:5000].mean(),
    )
    predicted = fitted.predict_proba(x[5000:])[:, 1]
    assert predicted.mean() == pytest.approx(rate, rel=0.25) and fitted.model == st.MLPClassifier()
    assert metrics.log_loss(y[5000:], predicted) < metrics.log_loss(y[5000:], np.full(20_000, rate))


def test_on_spark_huber_resists_wild_targets(spark):
    truth = 200 + X @ [30, -20]
    frame = spark.createDataFrame(ROWS.assign(label=truth * np.resize([100] + [1] * 49, 4000)))
    fitted = master(batch_size="auto").fit(st.LinearRegression(loss="huber"), frame)
    assert np.abs(fitted.transform(frame).toPandas().prediction - truth).mean() < 2


@pytest.mark.parametrize(
    ("options", "label", "arguments", "message"),
    [
        ({"loss": "poison"}, COUNTS, {}, "loss must be one of"),
        ({"power": 1.5}, COUNTS, {}, 'power is for loss="tweedie"'),
        ({"loss": "quantile", "quantiles": [0.9, 0.1]}, COUNTS, {}, "rising numbers"),
        ({"loss": "poisson"}, COUNTS - 1, {}, "'label' has the value -1, but loss=\"poisson\" needs"),
        ({"loss": "gamma"}, COUNTS, {}, 'has the value 0.*"tweedie", which allows zeros'),
        ({}, COUNTS, {"exposure": "years"}, "exposure is for a regression with"),
        ({"loss": "poisson"}, COUNTS, {"exposure": "a"}, "exposure column 'a' has -"),
        ({"loss": "poisson"}, COUNTS, {"normalize_target": "standard"}, "Leave normalize_target out"),
    ],
)
def test_what_a_loss_cannot_take_is_explained(options, label, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(st.MLPRegressor(**options), label, **arguments)


def test_several_labels_are_a_logistic_regression_each(tmp_path):
    rows = ROWS.assign(p=X[:, 0] > RANDOM.logistic(size=4000), q=(X[:, 1] - 1 > RANDOM.logistic(size=4000)) * 1)
    wrapper(batch_size=100).fit(st.LogisticRegression(), rows, label=["p", "q"], validation=rows, epochs=20).save(
        tmp_path
    )
    fitted, truth = st.load(tmp_path), rows[["p", "q"]].to_numpy(int)
    expected = [linear_model.LogisticRegression(C=1e9).fit(X, each).predict_proba(X)[:, 1] for each in truth.T]
    np.testing.assert_allclose(fitted.predict_proba(rows), np.transpose(expected), atol=0.02)
    found = fitted.evaluate(rows)
    assert found["f1"] == pytest.approx(metrics.f1_score(truth, fitted.predict(rows), average="macro"))
    assert found["auc_by_label"] == pytest.approx(
        metrics.roc_auc_score(truth, fitted.predict_proba(rows), average=None)
    )
    assert fitted.classes == ["p", "q"] and "Rise in the loss" in fitted.report(tmp_path / "r.html", rows).read_text()
    with pytest.raises(st.DataError, match="'q' has 2, but each"):
        fitted.evaluate(rows.assign(q=2))


@pytest.mark.any_spark
def test_counts_and_an_own_metric_go_through_the_parameter_server_and_transform(spark):
    rows = ROWS.assign(label=COUNTS, years=YEARS)
    frame, own = spark.createDataFrame(rows), {"excess": lambda labels, predictions: predictions - labels}
    trainer = server_master(batch_size=100)
    fitted = trainer.fit(
        st.LinearRegression(loss="poisson"), frame, exposure="years", validation=frame, metrics=own, epochs=5
    )
    predicted = fitted.transform(frame).toPandas().prediction
    np.testing.assert_allclose(predicted, RATE * YEARS, rtol=0.25)
    excess = pytest.approx(predicted.mean() - COUNTS.mean(), abs=1e-6)
    assert fitted.history[-1]["val_excess"] == excess and fitted.evaluate(frame, metrics=own)["excess"] == excess


@pytest.mark.parametrize("kind", [st.LinearRegression, st.MLPRegressor])
def test_a_regressor_is_still_a_plain_dataclass(kind):
    model = kind(loss="huber", delta=2.0)
    assert kind(**asdict(model)) == model != kind()
    assert replace(model, loss="squared", delta=None) == kind()
    assert replace(model, delta=3.0, l2=0.1) == kind(loss="huber", delta=3.0, l2=0.1)
