from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import wrapper

import sparktrain as st

MODELS = {"linear": st.LogisticRegression(), "tabular": st.TabularClassifier(hidden_layer_sizes=[16], ensemble_size=2)}


def orders(rows=2000, seed=0):
    random = np.random.default_rng(seed)
    price, region = random.lognormal(size=rows), random.choice(["north", "south", "west"], rows, p=[0.5, 0.3, 0.2])
    table = pd.DataFrame({"price": price, "age": random.normal(40, 9, rows), "region": region})
    table["shop"] = [f"shop {number}" for number in random.integers(300, size=rows)]
    return table.assign(label=np.log(price) + (region == "north") + random.logistic(size=rows) > 0)


@pytest.fixture(scope="module", params=MODELS)
def fitted(request):
    return wrapper().fit(MODELS[request.param], orders(), validation=0, epochs=2)


def psi(before, now):
    before, now = (np.maximum(counts / np.sum(counts), 1e-4) for counts in (before, now))
    return ((now - before) * np.log(now / before)).sum()


def test_like_rows_show_no_drift(fitted):
    found = fitted.drift(orders(seed=1).drop(columns="label"))
    assert list(found) == ["column", "psi", "nulls", "unseen"]
    assert found["column"].tolist() == ["price", "age", "region", "shop", "prediction"]
    assert found.psi.max() < 0.05 and found.nulls.max() == 0 and found.unseen.max() < 0.02


def test_prices_in_cents_are_found_and_nothing_else_is_blamed(fitted):
    rows = orders(seed=1)
    found = fitted.drift(rows.assign(price=rows.price * 100)).set_index("column")
    assert found.psi.gt(0.25).tolist() == [True, False, False, False, True]
    assert found.unseen["price"] == pytest.approx((rows.price * 100 > orders().price.max()).mean())


def test_the_figures_are_those_of_the_usual_calculation(fitted):
    train, rows = orders(), orders(seed=1)
    rows["age"] += 4
    rows.loc[:199, "region"], rows.loc[:99, "price"], rows.loc[:49, "shop"] = "east", np.nan, None
    found = fitted.drift(rows).set_index("column")
    regions = (table.region.value_counts().reindex(rows.region.unique(), fill_value=0) for table in (train, rows))
    assert found.psi["region"] == pytest.approx(psi(*regions), rel=1e-4)
    for name, values in (("age", lambda table: table.age), ("prediction", lambda t: fitted.predict_proba(t)[:, 1])):
        edges = np.quantile(values(train), np.arange(1, 10) / 10)
        counts = (np.bincount(np.digitize(values(table), edges)) for table in (train, rows))
        assert found.psi[name] == pytest.approx(psi(*counts), abs=0.003)
    assert found.nulls.tolist() == [0.05, 0, 0, 0.025, 0] and found.unseen["region"] == 0.1


def test_drift_is_saved_and_calibration_leaves_it(fitted, tmp_path):
    rows = orders(300, seed=1)
    fitted.calibrate(rows.assign(label=~rows.label | (rows.age > 30))).save(tmp_path / "model")
    pd.testing.assert_frame_equal(st.load(tmp_path / "model").drift(rows), fitted.drift(rows))
    with pytest.raises(ValueError, match="no summary of its training rows"):
        replace(fitted, profile=None).drift(rows)
    with pytest.raises(st.DataError, match="empty"):
        fitted.drift(rows[:0])


def test_each_segment_has_the_metrics_of_its_own_rows(fitted):
    rows = orders(9000, seed=1).assign(weight=lambda table: table.age.abs())
    rows["team"] = np.where(rows.label & (rows.age > 60), "sure", rows.region.where(rows.age > 30))
    arguments = {"sample_weight": "weight", "metrics": {"hits": lambda labels, predictions: labels == predictions}}
    found = fitted.evaluate(rows, by="team", **arguments)
    assert found.team.tolist() == ["north", "south", "sure", "west", None] and found.examples.sum() == len(rows)
    for _, row in found.iterrows():
        expected = fitted.evaluate(rows[rows.team.fillna("") == (row.team or "")], **arguments)
        del expected["confusion_matrix"]
        assert row.drop("team").to_dict() == pytest.approx(expected, rel=1e-5, nan_ok=True)
    with pytest.raises(st.DataError, match="'age' has more than 1,000 different values"):
        fitted.evaluate(rows, by="age")
    with pytest.raises(st.DataError, match=r"'regio' is not in the input\. Did you mean 'region'"):
        fitted.evaluate(rows, by="regio")


def test_the_report_shows_both_and_keeps_a_segments_name_text(fitted, tmp_path):
    rows = orders(200, seed=1).assign(team=["<script>$x^$", "b"] * 99 + ["b", "one person"])
    page = fitted.report(tmp_path / "report.html", rows, by="team").read_text()
    assert "<h2>Drift</h2>" in page and "Population stability index" in page and "<h2>Segments</h2>" in page
    assert "&lt;script&gt;$x^$" in page and "<script>" not in page and "one person" not in page
