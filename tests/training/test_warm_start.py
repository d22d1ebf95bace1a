import numpy as np
import pandas as pd
import pytest
from support import blobs, wrapper

import sparktrain as st

X, Y = blobs(300, classes=3)
TABLE = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "shop": np.arange(300) % 4, "y": np.array([*"pqr"])[Y]})
COLUMNS = {"label": "y", "categorical": ["shop"]}


@pytest.fixture(scope="module")
def earlier():
    return wrapper().fit(st.MLPClassifier(), TABLE, epochs=10, **COLUMNS)


def test_two_fits_equal_one_of_twice_the_length(tmp_path):
    trainer = wrapper(optimizer=st.Adam(learning_rate=0.01), shuffle_limit=0, averaging_frequency=4)
    trainer.fit(st.MLPClassifier(), TABLE, epochs=2, **COLUMNS).save(tmp_path)
    first = st.load(tmp_path)
    second, whole = trainer.fit(first, TABLE, epochs=2), trainer.fit(st.MLPClassifier(), TABLE, epochs=4, **COLUMNS)
    np.testing.assert_array_equal(second.flat_parameters, whole.flat_parameters)
    np.testing.assert_array_equal(first.flat_parameters, st.load(tmp_path).flat_parameters)


def test_new_rows_are_encoded_as_the_old_ones_were(earlier):
    new = TABLE[TABLE.y == "q"].assign(a=lambda rows: rows.a + 50, shop=9, extra="unused")
    still = wrapper(optimizer=st.SGD(learning_rate=0.0))
    for model in (warm := still.fit(earlier, new, epochs=1), still.fit(warm, new, epochs=1, **COLUMNS)):
        np.testing.assert_array_equal(model.predict_proba(TABLE), earlier.predict_proba(TABLE))


def test_the_defaults_do_not_wipe_out_what_was_learned(earlier):
    warm = wrapper().fit(earlier, TABLE[:30], epochs=10)
    assert warm.history[0]["loss"] < 1.5 * earlier.evaluate(TABLE[:30])["loss"]
    assert warm.evaluate(TABLE)["accuracy"] > earlier.evaluate(TABLE)["accuracy"] - 0.05


def test_weights_are_those_of_the_new_rows(earlier):
    new = TABLE[TABLE.y != "p"].assign(w=7.0)
    warm = wrapper(optimizer=st.SGD(learning_rate=0.0)).fit(
        earlier, new, epochs=1, sample_weight="w", class_weight={"q": 0}
    )
    assert warm.history[0]["loss"] == pytest.approx(earlier.evaluate(new[new.y == "r"])["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("data", "arguments", "words"),
    [
        (TABLE.assign(y="s"), {}, "has 's'.*cannot add classes"),
        (TABLE.drop(columns="b"), {}, "'b' is not in the training data"),
        (TABLE, {"features": ["a", "b"]}, "whose features is"),
        (TABLE, {"label": "shop"}, "whose label is"),
        (TABLE, {"normalize": "none"}, "whose normalize is 'auto'"),
        (TABLE, {"categorical": ["a"]}, "whose categorical is"),
    ],
)
def test_what_a_warm_start_cannot_change_is_named(earlier, data, arguments, words):
    with pytest.raises(ValueError, match=words):
        wrapper().fit(earlier, data, **arguments)
