import numpy as np
import pandas as pd
import pytest
from support import Crash, wrapper

import sparktrain as st

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RANDOM.uniform(-1, 1, 2000)})
ROWS["label"] = 5000 + 1000 * ROWS.x + RANDOM.uniform(-500, 500, 2000)
MODELS = {
    "linear": st.LinearRegression,
    "mlp": lambda **options: st.MLPRegressor(hidden_layer_sizes=[16], **options),
    "tabular": lambda **options: st.TabularRegressor(hidden_layer_sizes=[16], ensemble_size=2, **options),
}


def squared(labels, outputs):
    return (outputs - labels) ** 2, 2 * (outputs - labels)


def stock(labels, outputs):
    """A missing unit costs nine times a spare one, so the best stock is the demand's 90th percentile."""
    slopes = np.where(outputs < labels, -9, 1)
    return slopes * (outputs - labels), slopes


def fit(model, rows=ROWS, options=None, **arguments):
    return wrapper(**{"batch_size": 32, **(options or {})}).fit(model, rows, **{"epochs": 8, **arguments})


@pytest.mark.parametrize("kind", MODELS.values(), ids=MODELS)
def test_it_finds_the_optimum_and_reports_the_loss_in_the_labels_units(kind):
    fitted = fit(kind(loss=stock))
    predicted = fitted.predict(ROWS)
    assert np.abs(predicted - (5400 + 1000 * ROWS.x)).mean() < 60
    assert fitted.evaluate(ROWS)["loss"] == pytest.approx(stock(ROWS.label, predicted)[0].mean(), rel=1e-5)


@pytest.mark.parametrize("label", ["label", ["label", "opposite"]])
def test_the_squared_error_trains_as_the_built_in_one_does(label):
    rows, options = ROWS.assign(opposite=-ROWS.label), {"optimizer": st.SGD(learning_rate=0.02)}
    own, usual = (
        fit(st.LinearRegression(loss=loss), rows, options, features=["x"], label=label, epochs=1)
        for loss in (squared, "squared")
    )
    np.testing.assert_allclose(own.flat_parameters, usual.flat_parameters, atol=1e-4)


def test_counts_stay_whole_and_outputs_may_be_logarithms():
    def poisson(labels, outputs):
        assert (labels == labels.round()).all()
        return np.exp(outputs) - labels * outputs, np.exp(outputs) - labels

    def whole(labels, outputs):
        assert (labels == labels.round()).all()
        return squared(labels, outputs)

    counts = ROWS.assign(label=np.random.default_rng(1).poisson(np.exp(1 + ROWS.x)))
    fitted = fit(st.LinearRegression(loss=poisson), counts, normalize_target="none")
    assert fitted.predict({"x": [0.0, 1.0]}) == pytest.approx([1, 2], abs=0.08)
    fit(st.LinearRegression(loss=whole), counts, epochs=1)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y, z: ((z - y) ** 2, z - y), "gives the derivative .* but its losses change at the rate"),
        (lambda y, z: ((z - y) ** 2, 2 * (y - z)), "gives the derivative"),
        (lambda y, z: (stock(y, z)[0], np.sign(z - y)), "gives the derivative"),
        (lambda y, z: (np.mean((z - y) ** 2), 2 * (z - y)), "must return a pair: each row's loss"),
        (lambda y, z: (z - y) ** 2, "must return a pair"),
        (lambda y, z: (np.exp(z) - y * z, np.exp(z) - y), 'is not finite .*normalize_target="none"'),
    ],
)
def test_a_faulty_function_is_refused_before_the_first_round(loss, message):
    with pytest.raises(ValueError, match=message):
        fit(st.LinearRegression(loss=loss), options={"callbacks": [Crash(1)]})


def test_a_saved_model_holds_no_code_and_takes_the_function_back(tmp_path):
    fitted = fit(MODELS["tabular"](loss=stock), epochs=1)
    fitted.save(tmp_path / "model")
    loaded, whole = st.load(tmp_path / "model"), st.load(tmp_path / "model", loss=stock)
    assert np.array_equal(loaded.predict(ROWS), fitted.predict(ROWS)) and whole.evaluate(ROWS) == fitted.evaluate(ROWS)
    for use in (loaded.evaluate, lambda rows: fit(loaded, rows)):
        with pytest.raises(ValueError, match=r"your own function stock.*st.load\(path, loss="):
            use(ROWS)
    assert fit(whole).evaluate(ROWS)["loss"] < fitted.evaluate(ROWS)["loss"]


def test_a_resumed_fit_gives_the_undisturbed_model_and_refuses_another_loss(tmp_path):
    def run(loss, *callbacks, **arguments):
        return fit(MODELS["tabular"](loss=loss), ROWS, {"callbacks": callbacks, "checkpoint_every": 1}, **arguments)

    with pytest.raises(SystemError):
        run(stock, Crash(3), checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="was 'stock' and is 'squared'"):
        run(squared, checkpoint_dir=tmp_path, resume=True)
    resumed = run(stock, checkpoint_dir=tmp_path, resume=True)
    assert resumed.flat_parameters.tobytes() == run(stock).flat_parameters.tobytes()
    assert fit(resumed, epochs=1).history
