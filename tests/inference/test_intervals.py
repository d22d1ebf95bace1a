import graphs
import numpy as np
import pandas as pd
import pytest
from support import wrapper

import sparktrain as st

QUANTILES = {"loss": "quantile", "quantiles": [0.05, 0.5, 0.95]}
TARGETS = {
    "skewed": lambda x, random: np.exp(x + random.normal(size=len(x))),
    "counts": lambda x, random: random.poisson(np.exp(1.5 * x + 1)),
    "signed": lambda x, random: x + random.standard_t(2, len(x)),
    "shares": lambda x, random: np.clip(0.5 + 0.3 * x + random.normal(0, 0.1, len(x)), 0, 1),
}


def table(target, rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 4))
    return pd.DataFrame(x).add_prefix("x").assign(label=TARGETS[target](x[:, 0], random))


def coverage(fitted, rows):
    low, _, high = fitted.predict(rows).T
    return np.mean((low <= rows.label) & (rows.label <= high))


def overfitted(target):
    model = st.TabularRegressor(**QUANTILES, hidden_layer_sizes=[64], ensemble_size=1, dropout=0)
    return wrapper(num_workers=1).fit(model, table(target, 200, 0), validation=0, epochs=30)


@pytest.mark.parametrize("target", TARGETS)
def test_an_overfitted_interval_covers_new_rows_once_calibrated(target):
    fitted, new = overfitted(target), table(target, 20_000, 2)
    calibrated = fitted.calibrate(table(target, 5000, 1))
    assert coverage(fitted, new) < 0.8 and 0.885 < coverage(calibrated, new) < 0.915
    predicted = calibrated.predict(new)
    assert (np.diff(predicted) >= 0).all()
    assert (predicted.min() >= 0, predicted.max() <= 1) == (target != "signed", target == "shares")
    errors = new.label.to_numpy()[:, None] - predicted
    pinball = np.maximum(errors * QUANTILES["quantiles"], errors * np.subtract(QUANTILES["quantiles"], 1)).mean()
    assert calibrated.evaluate(new)["loss"] == pytest.approx(pinball, rel=1e-4)


def test_a_bound_is_the_order_statistic_of_split_conformal_prediction():
    fitted, rows = wrapper().fit(st.LinearRegression(**QUANTILES), table("signed", 500, 0)), table("signed", 99, 1)
    residuals = np.sort(rows.label.to_numpy()[:, None] - fitted.predict(rows), axis=0)
    shifts = fitted.calibrate(rows).predict(rows) - fitted.predict(rows)
    np.testing.assert_allclose(np.median(shifts, axis=0), residuals[[4, 49, 94], [0, 1, 2]], atol=1e-4)


def test_a_linear_models_count_is_never_negative_also_saved_and_in_onnx(tmp_path):
    fitted, rows = wrapper().fit(st.LinearRegression(**QUANTILES), table("counts", 500, 0)), table("counts", 500, 1)
    fitted.calibrate(rows).calibrate(rows).save(tmp_path / "model")
    loaded = st.load(tmp_path / "model")
    assert fitted.predict(rows).min() < 0 == loaded.predict(rows).min()
    np.testing.assert_allclose(loaded.predict(rows), fitted.calibrate(rows).predict(rows), atol=1e-6)
    session = graphs.session_of(loaded, tmp_path)
    graphs.assert_scores_alike(loaded, rows, graphs.run(session, graphs.feed(session, rows)))
    with pytest.raises(st.DataError, match="at least 19 rows to be calibrated, and the data has 18"):
        fitted.calibrate(rows[:18])
