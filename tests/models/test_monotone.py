from dataclasses import replace

import graphs
import numpy as np
import pandas as pd
import pytest
from support import wrapper

import sparktrain as st

DIRECTIONS = {"late": 1, "income": -1}
GRIDS = {"late": [-1e30, -5, *np.arange(0, 9, 0.25), 95, 96, 97, 98, 1e30], "income": [-1e9, *np.geomspace(1e-3, 1e9)]}


def applicants(rows=1500, seed=0):
    """The risk dips at three late payments, and the code 98 stands for none, so a free network is not monotone."""
    random = np.random.default_rng(seed)
    late, income, age = random.poisson(2, rows), random.lognormal(size=rows), random.uniform(-1, 1, rows)
    city = random.choice(["a", "b"], rows)
    risk = late * np.where(city == "a", 1, 0.2) - 2 * (late == 3) - np.log(income) + 3 * age**2 - 2
    table = pd.DataFrame({"late": late, "income": income, "age": age, "city": city, "risk": risk})
    table.loc[table.index[late == 0][:12], "late"] = 98
    table.loc[::9, "income"] = np.nan
    return table.assign(label=risk + random.logistic(size=rows) > 0, claims=random.poisson(np.exp(risk / 4)))


def fit(model, rows=None, label="label", **arguments):
    rows = applicants() if rows is None else rows
    trainer, features = wrapper(batch_size="auto", threads_per_worker=1), ["late", "income", "age", "city"]
    return trainer.fit(model, rows, features=features, label=label, **{"epochs": 6, **arguments})


def worst_step(predict):
    """The largest step against a direction, over all the grids' values and a hundred rows, beside the whole spread."""
    rows, steps = applicants(100, seed=1), []
    for column, grid in GRIDS.items():
        curves = predict(pd.concat([rows.assign(**{column: float(value)}) for value in grid]))
        curves = curves.reshape(len(grid), -1)
        steps.append((-DIRECTIONS[column] * np.diff(curves, axis=0)).max() / np.ptp(curves))
    return max(steps)


def small(kind, **options):
    return kind(hidden_layer_sizes=[32], ensemble_size=2, **{"monotone": DIRECTIONS, **options})


def test_it_holds_where_a_free_network_fails_also_calibrated_saved_and_in_onnx(tmp_path):
    free, fitted = (fit(small(st.TabularClassifier, monotone=given)) for given in (None, DIRECTIONS))
    assert worst_step(lambda rows: free.predict_proba(rows)[:, 1]) > 0.05
    assert fitted.evaluate(applicants(seed=2))["auc"] > free.evaluate(applicants(seed=2))["auc"] - 0.02
    fitted.calibrate(applicants(seed=3)).save(tmp_path / "model")
    loaded = st.load(tmp_path / "model")
    session, rows = graphs.session_of(loaded, tmp_path), applicants(50, seed=4)
    graphs.assert_scores_alike(loaded, rows, graphs.run(session, graphs.feed(session, rows)))
    assert worst_step(lambda rows: loaded.predict_proba(rows)[:, 1]) < 1e-6
    assert worst_step(lambda rows: graphs.run(session, graphs.feed(session, rows))["probability"][:, 1]) < 1e-6
    np.testing.assert_allclose(loaded.predict_proba(rows.iloc[1].to_dict()), loaded.predict_proba(rows)[[1]], atol=1e-5)


@pytest.mark.parametrize(
    ("label", "options"),
    [("risk", {}), ("claims", {"loss": "poisson"}), ("claims", {"loss": "quantile", "quantiles": [0.1, 0.9]})],
)
def test_it_holds_for_any_parameters_under_each_link(label, options):
    fitted = fit(small(st.TabularRegressor, **options), label=label, epochs=1)
    parameters = np.random.default_rng(0).normal(0, 0.3, fitted.state.parameters.shape).astype(np.float32)
    fitted = replace(fitted, state=replace(fitted.state, parameters=parameters))
    assert worst_step(fitted.predict) < 1e-6


def test_the_other_columns_decide_how_steep_the_rise_is():
    fitted, rows = fit(small(st.TabularRegressor), label="risk", epochs=15), applicants(200, seed=1)
    rises = (fitted.predict(rows.assign(late=5)) - fitted.predict(rows.assign(late=0))).round(3)
    assert pd.Series(rises).groupby(rows.city).mean().tolist() == pytest.approx([5, 1], abs=1)


def test_a_warm_start_keeps_the_predictions_and_learns_a_wider_range():
    first, rows = fit(small(st.TabularRegressor), label="risk"), applicants(seed=1)
    richer = rows.assign(income=rows.income * 1000, risk=rows.risk - np.log(1000))
    still = wrapper(optimizer=st.SGD(learning_rate=0.0)).fit(first, richer, epochs=1)
    usual = rows[rows.income < 10]  # Far values are squashed, and the new rows change which ones are far.
    np.testing.assert_allclose(still.predict(usual), first.predict(usual), atol=0.002)
    warm = fit(first, pd.concat([rows, richer]), label="risk")
    assert warm.evaluate(richer)["rmse"] < first.evaluate(richer)["rmse"] / 2 and worst_step(warm.predict) < 1e-6


@pytest.mark.parametrize(
    ("monotone", "arguments", "message"),
    [
        ({"lat": 1}, {}, "monotone column 'lat' is not in the features. Did you mean 'late'"),
        ({"city": 1}, {}, "'city', which is read as .*Convert it to numbers"),
        ({"late": 1}, {"categorical": ["late"]}, "'late', .*keep it out of categorical"),
        ({"late": 1}, {"normalize": "linear"}, "Leave normalize out"),
        ({"late": 2}, {}, "monotone has 'late': 2"),
        ({"late": True}, {}, "monotone has 'late': True"),
        ([1, 0], {}, "monotone must be a dict"),
        ({"late": 1}, {"label": "claims"}, "'claims' has .* classes.*monotone.*TabularRegressor"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused(monotone, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(st.TabularClassifier(monotone=monotone), **arguments)
