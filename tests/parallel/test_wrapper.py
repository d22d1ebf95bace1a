import tempfile
import threading
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import blobs, planned, wrapper
from threadpoolctl import threadpool_info

import sparktrain as st
from sparktrain.training.worker import Replica

X, Y = blobs(120)


def trainer_threads():
    return [thread for thread in threading.enumerate() if "_thread_" in thread.name]


def test_every_kind_of_table_gives_the_same_model_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    frame, blas = pd.DataFrame(X).assign(label=Y), threadpool_info()
    tables = [
        (X, Y),
        {"features": X, "label": Y},
        frame,
        (pd.DataFrame(X), Y),
        pa.Table.from_pandas(frame.rename(columns=str)),
    ]
    first, *others = (wrapper().fit(st.MLPClassifier(), table, validation=0.2, epochs=3) for table in tables)
    assert first.history[-1]["val_accuracy"] > 0.8
    for other in others:
        np.testing.assert_allclose(other.flat_parameters, first.flat_parameters, atol=1e-4)
    assert not trainer_threads()
    assert not list(tmp_path.iterdir())
    assert all(pool in threadpool_info() for pool in blas)


def test_the_model_is_the_mean_by_rows_of_all_replicas_and_threads_last_the_fit():
    threads = set()

    class Own(st.Trainer):
        def fit_minibatch(self, minibatch, etl_seconds):
            threads.add(threading.current_thread())
            super().fit_minibatch(minibatch, etl_seconds)

        def averaging_required(self):
            return False

    tables = [(X[:100], Y[:100]), (X[:0], Y[:0]), (X[100:], Y[100:])]
    parallel = wrapper(num_workers="auto", repartition=False, trainer=Own, averaging_frequency=100)
    fitted = parallel.fit(st.LogisticRegression(), tables, epochs=3)
    replicas = [trainer.get_model().flat_parameters for trainer in parallel.trainers]
    np.testing.assert_allclose(fitted.flat_parameters, np.average(replicas, axis=0, weights=[100, 20]), rtol=1e-6)
    assert np.abs(replicas[0] - replicas[1]).max() > 0.01
    assert sorted(thread.name[-9:] for thread in threads) == ["_thread_0", "_thread_2"]


def test_shared_updates_follow_the_threshold_rule():
    x, y = X[:12].astype(float), X[:12] @ np.arange(4.0)
    parts = [slice(0, 8), slice(8, 10), slice(10, 11)]  # The last has a row at only one of the steps.
    parallel = wrapper(
        num_workers=3,
        repartition=False,
        batch_size=2,
        shuffle_limit=0,
        optimizer=st.SGD(learning_rate=0.002),
        training_mode="shared_gradients",
        threshold=0.05,
    )
    model = st.LinearRegression(fit_intercept=False)
    fitted = parallel.fit(model, [(x[part], y[part]) for part in parts], validation=(x, y), epochs=9, normalize="none")

    weights, residuals = np.zeros(4), np.zeros((3, 4))
    for step in [0, 1] * 9:
        for residual, part in zip(residuals, parts, strict=True):
            rows = np.arange(12)[part]
            rows = rows[step * len(rows) // 2 : (step + 1) * len(rows) // 2]
            residual -= 0.002 * 2 * x[rows].T @ (x[rows] @ weights - y[rows]) / max(len(rows), 1)
        messages = 0.05 * np.sign(residuals) * (np.abs(residuals) >= 0.05)
        residuals, weights = residuals - messages, weights + messages.sum(axis=0)
    assert weights.any()
    np.testing.assert_allclose(fitted.flat_parameters, weights, atol=1e-5)
    np.testing.assert_allclose([trainer.residual for trainer in parallel.trainers], residuals, atol=1e-5)
    assert not any(trainer.averaging_required() for trainer in parallel.trainers)


@pytest.mark.parametrize("mode", ["averaging", "shared_gradients"])
def test_a_threads_error_reaches_the_caller_and_stops_the_others(mode):
    steps = []

    class Fail(st.TrainingListener):
        def on_step(self, context):
            steps.append(context.step)
            time.sleep(0.05 * (context.worker != 1))
            if (context.worker, context.step) == (1, 3):
                raise KeyError("injected fault")

    with pytest.raises(KeyError, match="injected fault"):
        wrapper(num_workers=3, batch_size=1, listeners=[Fail()], training_mode=mode, averaging_frequency=40).fit(
            st.LinearSVC(), (X, Y)
        )
    assert max(steps) < 20  # The round has 40.
    assert not trainer_threads()


def test_a_trainer_that_overrides_feeding_gets_each_minibatch_and_the_same_model():
    fed = []

    class Own(st.Trainer):
        def feed_data_set(self, minibatch, etl_time=0.0):
            fed.append((self.get_uuid()[-1], len(minibatch)))
            super().feed_data_set(minibatch, etl_time)

    own, usual = (wrapper(trainer=kind).fit(st.LinearSVC(), (X, Y), epochs=1) for kind in (Own, None))
    assert fed == [("0", 10), ("1", 10)] * 6
    np.testing.assert_array_equal(own.flat_parameters, usual.flat_parameters)


@pytest.mark.parametrize("mode", ["averaging", "shared_gradients"])
def test_stop_fit_returns_the_average_so_far(mode):
    class Stop(st.TrainingListener):
        def on_step(self, context):
            if context.step == 3:
                parallel.stop_fit()

    parallel = wrapper(batch_size=1, listeners=[Stop()], averaging_frequency=1000, training_mode=mode)
    fitted = parallel.fit(st.LinearSVC(), (X, Y), epochs=5)
    (only,) = fitted.rounds
    assert only["examples"] == 2 * only["steps"] == fitted.history[-1]["examples"] < 20
    mean = np.mean([trainer.get_model().flat_parameters for trainer in parallel.trainers], axis=0)
    np.testing.assert_allclose(fitted.flat_parameters, mean, rtol=1e-6)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: wrapper(averaging_frequency=0), "averaging_frequency"),
        (lambda: wrapper(training_mode="shared_gradients", trainer=st.Trainer), "has its own trainer"),
        (lambda: wrapper().fit(st.LinearSVC(), X), "dict of arrays"),
        (lambda: wrapper().fit(st.LinearSVC(), (X[:0], Y[:0])), "empty"),
        (lambda: wrapper().fit(st.LinearSVC(), (X, Y[:5])), "different lengths"),
        (lambda: wrapper().fit(st.LinearSVC(), (X, Y), label="y"), "'y' is not in"),
        (lambda: wrapper().fit(st.LinearSVC(), (X, Y), validation={"features": X}), "'label' is not in the validation"),
    ],
)
def test_mistakes_are_named(use, words):
    with pytest.raises((ValueError, TypeError), match=words):
        use()


BATCH = st.DataSet(X[:10], Y[:10])


@pytest.fixture
def make_trainer():
    """Started trainers of a logistic regression, outside any wrapper."""
    made = []

    def make(kind=st.Trainer):
        _, job = planned(st.LogisticRegression(), 100, optimizer=st.Adam(learning_rate=0.1))
        made.append(kind(Replica(job, 0), "id"))
        made[-1].replica.set_updater_state(None)
        made[-1].replica.begin(job.schedule.rounds(1)[0])
        made[-1].start()
        made[-1].wait_till_running()
        return made[-1]

    yield make
    for trainer in made:
        trainer.shutdown()


def test_a_trainers_parameters_and_optimizer_state_can_be_replaced(make_trainer):
    one, other = make_trainer(), make_trainer()
    one.feed_data_set(BATCH, 250)
    one.wait_until_idle()
    assert one.replica.finish().training_stats.seconds("get_data") == 0.25
    other.update_model(one)
    np.testing.assert_array_equal(other.get_model().flat_parameters, one.get_model().flat_parameters)
    np.testing.assert_array_equal(other.get_updater_params(), one.get_updater_params())
    assert one.get_updater_params().any()

    other.update_model_params(np.arange(5))
    other.update_updater_params(np.ones(10))
    assert other.get_model().named_parameters["bias_0"] == 4
    assert other.get_updater_params().tolist() == [[1] * 5] * 2
    fitted = wrapper().fit(st.LogisticRegression(), (X, Y), epochs=1)
    other.update_model(fitted)
    np.testing.assert_array_equal(other.get_updater_params(), fitted.state.updater_state)
    with pytest.raises(ValueError, match="must have 5 values, but 2"):
        other.update_model_params([1, 2])
    with pytest.raises(TypeError, match="must be a MultiDataSet"):
        other.feed_multi_data_set(BATCH)


def test_the_queue_holds_one_waits_cost_nothing_and_shutdown_does_not_drain(make_trainer):
    release, trained = threading.Event(), []

    class Held(st.Trainer):
        def fit_minibatch(self, minibatch, etl_seconds):
            trained.append(minibatch)
            release.wait()

    trainer = make_trainer(Held)
    trainer.feed_data_set(BATCH)
    trainer.feed_data_set(BATCH)

    def feed_a_third():
        with pytest.raises(RuntimeError, match="was shut down"):
            trainer.feed_data_set(BATCH)

    blocked = threading.Thread(target=feed_a_third)
    blocked.start()
    blocked.join(0.3)
    assert blocked.is_alive()
    if hasattr(time, "pthread_getcpuclockid"):
        assert time.clock_gettime(time.pthread_getcpuclockid(blocked.ident)) < 0.1
    assert (trainer.is_running(), trainer.get_uuid()) == (True, "id")

    trainer.request_stop()
    release.set()
    trainer.shutdown()
    blocked.join()
    assert (len(trained), trainer.is_running()) == (1, False)


def test_a_trainers_error_goes_to_its_handler_and_to_whoever_waits(make_trainer):
    trainer, heard = make_trainer(), []
    trainer.set_uncaught_exception_handler(lambda who, error: heard.append((who, type(error))))
    trainer.feed_data_set(st.DataSet(X[:10, :2], Y[:10]))
    for method in (trainer.wait_until_idle, trainer.is_running, trainer.wait_till_running):
        with pytest.raises(ValueError, match="shapes"):
            method()
    trainer.shutdown()
    assert heard == [(trainer, ValueError)]


def test_pandas_own_column_types_are_understood():
    table = pd.DataFrame(
        {
            "code": pd.Categorical(np.array([3, 500])[Y]),
            "bin": pd.cut(X[:, 0], 2),
            "rare": pd.arrays.SparseArray(X[:, 1]),
            "half": X[:, 2].astype(np.float16),
        }
    )
    pair = (table, Y[:, None])
    fitted = wrapper().fit(st.LogisticRegression(), pair, epochs=5)
    assert [each["kind"] for each in fitted.describe_columns()] == ["category", "category", "number", "number"]
    assert fitted.evaluate(pair)["accuracy"] == 1
