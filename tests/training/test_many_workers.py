import warnings

import numpy as np
import pytest
from sklearn import datasets
from support import blobs, planned, wrapper

import sparktrain as st


def test_16_workers_are_as_good_as_one_and_muon_is_why():
    x, y = datasets.make_classification(12_000, 20, n_informative=12, n_classes=8, class_sep=2, random_state=0)

    def loss(workers, **options):
        trainer = wrapper(num_workers=workers, batch_size=32, **options)
        return trainer.fit(st.MLPClassifier(), (x[2000:], y[2000:]), epochs=3).evaluate((x[:2000], y[:2000]))["loss"]

    assert loss(16) < loss(1) < loss(16, outer_optimizer=st.SGD(learning_rate=1.0, momentum=0.6, nesterov=True))


@pytest.mark.parametrize(
    ("model", "options", "outer"),
    [
        (st.MLPClassifier(), {}, "Muon"),
        (st.MLPClassifier(), {"num_workers": 2}, "SGD"),
        (st.MLPClassifier(), {"averaging_frequency": 100}, "SGD"),
        (st.MLPClassifier(), {"optimizer": st.Adam()}, "SGD"),
        (st.LogisticRegression(), {}, "SGD"),
    ],
)
def test_muon_is_chosen_for_a_network_on_many_workers_with_many_rounds(model, options, outer):
    fitted = wrapper(**{"num_workers": 3, **options}).fit(model, blobs(300), epochs=2)
    assert fitted.config["outer_optimizer"]["type"] == outer


def in_parts(x, y, order):
    return [(x[rows], y[rows]) for rows in np.array_split(order, 4)]


@pytest.mark.parametrize("is_regression", [False, True])
def test_sorted_partitions_get_one_warning_with_the_remedy_and_mixed_ones_get_none(is_regression):
    x, y = blobs(4000, classes=4)
    model, sign = st.MLPClassifier(), "mix the classes very differently"
    if is_regression:
        y, model, sign = y + np.random.default_rng(0).normal(size=len(y)), st.MLPRegressor(), "than their average does"
    trainer, by_label = wrapper(num_workers="auto", repartition=False), in_parts(x, y, np.argsort(y))
    with pytest.warns(UserWarning, match=f"{sign}.*Leave repartition=False out") as caught:
        trainer.fit(model, by_label, epochs=3)
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trainer.fit(model, in_parts(x, y, np.arange(len(y))), epochs=3)
        wrapper(num_workers=4).fit(model, by_label, epochs=3)


def test_a_wide_network_gets_a_lower_rate():
    def peak(width):
        optimizer = planned(st.MLPClassifier(hidden_layer_sizes=[width]), 1000)[0].optimizer
        return optimizer.learning_rate.learning_rate.learning_rate

    assert peak(64) == peak(256) > peak(2000) == 0.002
