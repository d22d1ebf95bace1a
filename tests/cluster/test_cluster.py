"""Separate executor processes, whose Python has the libraries but not sparktrain."""

import logging
import os
import sys
import sysconfig
import time
from dataclasses import replace
from pathlib import Path

import nested
import numpy as np
import pandas as pd
import psutil
import pytest
from queries_to_rank import MODEL, QueryWatcher, searches
from sessions import own_session
from shoppers import COLUMNS, events
from support import (
    assert_large_state_trains_as_on_threads,
    blobs,
    brief_master,
    frame_of,
    kill_own_executor,
    master,
    ratings,
    server_master,
    wait_for_executors,
    wrapper,
)

import sparktrain as st
from sparktrain.paramserver import FTRL

pytestmark = pytest.mark.cluster
X, Y = blobs(400, classes=3)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # -S skips the file that an editable install hooks in with, and the folder is not the checkout.
    python = tmp_path_factory.mktemp("executors") / "python"
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{sysconfig.get_path("purelib")}" exec {sys.executable} -S "$@"\n'
    )
    python.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", str(python))
        patch.delenv("PYTHONPATH", raising=False)
        with own_session("local-cluster[2,1,1024]", **{"spark.locality.wait": "1s", "spark.cores.max": "2"}) as session:
            wait_for_executors(session)

            def has_sparktrain(_):
                import importlib.util

                return importlib.util.find_spec("sparktrain") is not None

            assert session.sparkContext.range(2, numSlices=2).map(has_sparktrain).collect() == [False, False]
            yield session


def fit(cluster, **options):
    trainer = master(num_workers=2, batch_size=20, averaging_frequency=5, **options)
    frame = frame_of(cluster, X, Y)
    return trainer.fit(st.MLPClassifier(hidden_layer_sizes=[8]), frame, validation=0.1, epochs=2)


@pytest.fixture(scope="module")
def undisturbed(cluster):
    return fit(cluster, optimizer=st.Adam(learning_rate=0.05))


def refit(cluster, undisturbed, **options):
    fitted = fit(cluster, optimizer=st.Adam(learning_rate=0.05), **options)
    np.testing.assert_array_equal(fitted.flat_parameters, undisturbed.flat_parameters)
    assert fitted.history == undisturbed.history
    return fitted


def test_fit_and_scoring_work_on_executors_without_sparktrain(cluster, undisturbed):
    frame = frame_of(cluster, X, Y)
    assert len({event.process for event in undisturbed.stats.events if event.worker is not None}) > 1
    assert undisturbed.evaluate(frame)["accuracy"] > 0.8
    scored = [row.probability for row in undisturbed.transform(frame).collect()]
    np.testing.assert_allclose(scored, undisturbed.predict_proba(X), atol=1e-6)


def test_text_is_sampled_and_tokenized_on_the_executors(cluster):
    notes = [(f"Parcel {at} came {how}", how) for at in range(100) for how in ("late and broken", "in good time")]
    frame = cluster.createDataFrame([*notes, ("word " * 3000, "in good time")], ["note", "label"]).repartition(3)
    fitted = master(averaging_frequency=10**6).fit(st.LogisticRegression(), frame, validation=0.1, epochs=3)
    assert "note has 'good time'" in fitted.feature_names and fitted.evaluate(frame)["accuracy"] > 0.99


def test_explanations_calibration_and_own_metrics_work_there_too(cluster, undisturbed):
    frame, own = frame_of(cluster, X, Y), {"right": lambda labels, predictions: labels == predictions}
    calibrated = undisturbed.calibrate(frame)
    found = calibrated.evaluate(frame, metrics=own)
    assert found["right"] == found["accuracy"] and found["loss"] < undisturbed.evaluate((X, Y))["loss"]
    assert calibrated.feature_importance(frame)["features"] > 1
    explained = calibrated.explain(frame).first().explanation.features
    np.testing.assert_allclose(explained, calibrated.explain(X[:1]).features[0], atol=1e-4)
    shares = np.array(calibrated.explain(X).features.tolist())  # A tenth of these rows were held out.
    assert calibrated.encoder.mean_shares.any() and (np.abs(shares.mean(axis=0)) < 0.05 * shares.std(axis=0)).all()


@pytest.mark.parametrize("exchange", ["tree", "allreduce"])
def test_kernels_run_on_the_executors_and_change_no_number(cluster, undisturbed, exchange):
    class Expect(st.TrainingHook):
        def __init__(self, is_compiled):
            self.is_compiled = is_compiled

        def pre_update(self, minibatch, model):
            from sparktrain.kernels import means

            assert means.divide_and_round(np.ones(1), 1.0, np.ones(1, np.float32)) == self.is_compiled

    for kernels in ("numba", "numpy"):
        fitted = refit(cluster, undisturbed, exchange=exchange, kernels=kernels, hooks=[Expect(kernels == "numba")])
        assert fitted.config["kernels"] == kernels


def test_executors_without_numba_give_the_same_model_and_say_so(cluster, undisturbed, monkeypatch):
    monkeypatch.setitem(cluster.sparkContext.environment, "NUMBA_DISABLE_JIT", "1")  # The driver keeps its own.
    config = refit(cluster, undisturbed).config
    assert (config["kernels"], config["kernels_obstacle"]) == ("numpy", "on an executor, NUMBA_DISABLE_JIT is set")
    with pytest.raises(st.TrainingError, match="cannot be had, because on an executor"):
        fit(cluster, kernels="numba")


@pytest.mark.parametrize("exchange", ["tree", "allreduce"])
def test_an_undisturbed_fit_fills_each_shard_once(cluster, undisturbed, exchange, caplog):
    with caplog.at_level(logging.INFO, "sparktrain"):
        fit(cluster, exchange=exchange)
    assert "Rows by class" in caplog.text
    assert "shards" not in caplog.text


@pytest.mark.parametrize("validation", [0.1, st.ByTime("day")])
def test_groups_and_times_are_held_out_as_on_threads(cluster, validation):
    columns = ["sin(id div 4) x", "cos(id) spend", "hash(id div 4) > 0 label", "id % 50 day"]
    frame = cluster.range(0, 1200, 1, 3).selectExpr(*columns)
    arguments = {"features": ["x", "spend"], "validation": validation, "epochs": 1}
    fitted = brief_master().fit(st.LogisticRegression(), frame, **arguments)
    local = wrapper().fit(st.LogisticRegression(), frame.toPandas(), **arguments)
    assert "at random" not in fitted.config["validation"] and fitted.class_balance == local.class_balance
    np.testing.assert_allclose(
        fitted.encoder.inputs[0].normalizer.state.mean, local.encoder.inputs[0].normalizer.state.mean
    )


def test_a_fit_whose_uri_is_taken_by_another_leaves_it_alone(cluster, tmp_path, caplog):
    frame, arguments = frame_of(cluster, X, Y), {"checkpoint_dir": tmp_path.as_uri(), "resume": True}

    class Intrude(st.Callback):
        def on_fit_start(self, context):
            master().fit(st.LinearSVC(), frame, epochs=1, **arguments)

    master(keep_checkpoints=1, callbacks=[Intrude()]).fit(st.LogisticRegression(), frame, epochs=2, **arguments)
    assert "Another fit has taken checkpoint_dir" in caplog.text
    assert [type(st.load(each).model) for each in tmp_path.iterdir()] == [st.LinearSVC]


def test_a_task_placed_away_from_its_shard_gives_the_same_model(cluster, undisturbed, caplog):
    """After the first round, another job holds one executor's only slot, so its worker must run on the other."""
    from pyspark import InheritableThread

    context, folders = cluster.sparkContext, set()

    class Where(st.TrainingListener):
        def on_round_end(self, worker):
            worker.router.put_update(worker.record("where", os.environ["SPARK_LOCAL_DIRS"]))

    class Occupy(st.TrainingListener):
        thread = None

        def on_result(self, result):
            folders.update(each.data for each in result.listener_updates)
            if self.thread is None:
                self.thread = InheritableThread(lambda: context.range(1, numSlices=1).foreach(lambda _: time.sleep(6)))
                self.thread.start()
                time.sleep(1)
            else:
                self.thread.join()

    with caplog.at_level(logging.INFO, "sparktrain"):
        refit(cluster, undisturbed, listeners=[Where(), Occupy()])
    assert "without their shards" in caplog.text
    assert len(folders) == 2
    assert not [path for folder in folders for path in Path(folder).glob("sparktrain-*")]


def test_allreduce_gives_the_same_model_when_an_executor_is_killed(cluster, undisturbed, tmp_path):
    """The replacement takes longer to start than the timeout, but the session's settings ask for it."""

    class Kill(st.TrainingListener):
        def on_step(self, worker):
            if (worker.round, worker.worker) == (3, 1):
                kill_own_executor(tmp_path / "fired")

    fitted = fit(cluster, optimizer=st.Adam(learning_rate=0.05), exchange="allreduce", listeners=[Kill()], timeout=3)
    assert not psutil.pid_exists(int((tmp_path / "fired").read_text()))
    np.testing.assert_allclose(fitted.flat_parameters, undisturbed.flat_parameters, atol=1e-6)
    assert fitted.history == [pytest.approx(each) for each in undisturbed.history]


def test_a_state_that_travels_in_parts_gives_the_model_of_threads(cluster):
    assert_large_state_trains_as_on_threads(cluster, workers=2)


def test_a_network_for_tables_is_the_same_on_threads_and_on_each_exchange_despite_a_lost_executor(cluster, tmp_path):
    fired, frame = tmp_path / "fired", frame_of(cluster, X, Y)

    class Kill(st.TrainingListener):
        def on_step(self, context):
            if context.round == 2 and context.worker == 1:
                kill_own_executor(fired)

    model = st.TabularClassifier(hidden_layer_sizes=[8], embedding_size=4)
    options = {"num_workers": 2, "batch_size": 20, "averaging_frequency": 5, "repartition": False, "progress": False}
    expected = st.ParallelWrapper(**options).fit(model, [(X[:200], Y[:200]), (X[200:], Y[200:])], epochs=2)
    for exchange in ("allreduce", "tree"):
        wait_for_executors(cluster)
        fitted = master(**options, exchange=exchange, listeners=[Kill()] * (exchange == "tree")).fit(
            model, frame, epochs=2
        )
        np.testing.assert_allclose(fitted.flat_parameters, expected.flat_parameters, atol=1e-5)
        assert fitted.best_epoch == expected.best_epoch
    assert fired.exists()
    wait_for_executors(cluster)


@pytest.mark.parametrize("exchange", ["tree", "allreduce"])
def test_row_tables_give_the_undisturbed_model_when_an_executor_is_killed(cluster, tmp_path, exchange):
    fired, rows, model = tmp_path / "fired", ratings(1200), st.MatrixFactorization(rank=4)

    class Kill(st.TrainingListener):
        def on_step(self, context):
            if context.round == 3 and context.worker == 1:
                kill_own_executor(fired)

    options = {"num_workers": 2, "batch_size": 50, "averaging_frequency": 3, "progress": False}
    expected, frame = (
        st.ParallelWrapper(**options).fit(model, rows, epochs=1),
        cluster.createDataFrame(rows).coalesce(1),
    )
    wait_for_executors(cluster)
    fitted = master(**options, exchange=exchange, listeners=[Kill()]).fit(model, frame, epochs=1)
    np.testing.assert_allclose(fitted.flat_parameters, expected.flat_parameters, atol=1e-5)
    assert fired.exists()
    assert fitted.evaluate_ranking(frame) == pytest.approx(fitted.evaluate_ranking(rows))
    wait_for_executors(cluster)


def test_the_parameter_server_gives_the_same_model_when_a_servers_executor_is_killed(cluster, tmp_path):
    class Kill(FTRL):
        def handle_push(self, keys, values):
            if self.snapshot()["steps"] == 12 and self.intercept_key in keys:
                kill_own_executor(tmp_path / "fired")
            super().handle_push(keys, values)

    class Peek(st.Callback):  # It takes a snapshot, so the new servers start from trained keys.
        def on_round_end(self, context):
            return context.round == 1 and context.model()

    wait_for_executors(cluster)
    clean, fitted = (
        server_master(batch_size=20, steps_per_round=5, updater=updater, callbacks=[Peek()]).fit(
            st.LogisticRegression(), frame_of(cluster, X, Y), validation=0.1, epochs=2
        )
        for updater in (FTRL(), Kill())
    )
    assert not psutil.pid_exists(int((tmp_path / "fired").read_text()))
    np.testing.assert_array_equal(fitted.flat_parameters, clean.flat_parameters)
    assert fitted.history == clean.history


def test_code_follows_a_compiled_and_parametrized_module_to_the_executors(cluster):
    from following import require_that_code_follows

    wait_for_executors(cluster)
    require_that_code_follows(cluster)


def test_structs_and_maps_cross_executors(cluster):
    nested.assert_trains_and_scores(cluster)


def test_a_ranker_gets_whole_queries_and_its_monitoring_gives_the_local_figures(cluster):
    rows = searches()
    frame, watched = cluster.createDataFrame(rows).repartition(3), brief_master(hooks=[QueryWatcher(rows)])
    fitted = watched.fit(replace(MODEL, monotone={"price": -1}), frame, query="search", epochs=2)
    assert fitted.history[0]["examples"] + fitted.evaluation["examples"] == len(rows)
    pd.testing.assert_frame_equal(fitted.evaluate(frame, by="taste"), fitted.evaluate(rows, by="taste"), atol=1e-4)
    pd.testing.assert_frame_equal(fitted.drift(frame.drop("label", "search")), fitted.drift(rows), atol=1e-3)


def test_the_users_own_loss_reaches_the_executors(cluster):
    def doubled(labels, outputs):
        return (outputs - 2 * labels) ** 2, 2 * (outputs - 2 * labels)

    frame = cluster.range(400, numPartitions=2).selectExpr("sin(id) x", "sin(id) label")
    fitted = brief_master().fit(st.LinearRegression(loss=doubled), frame, epochs=3)
    assert fitted.evaluate(frame)["loss"] < 0.01 and fitted.predict({"x": [0.5]}) == pytest.approx([1], abs=0.1)


def test_histories_give_one_model_on_each_exchange_and_on_threads(cluster):
    log, model = events(), st.HistoryRecommender(rank=8)
    frame, arguments = cluster.createDataFrame(log), {**COLUMNS, "order": "step", "epochs": 2}
    options = {"batch_size": 128, "averaging_frequency": 4}
    expected = wrapper(**options).fit(model, log, **arguments)
    for exchange in ("tree", "allreduce"):
        fitted = master(exchange=exchange, **options).fit(model, frame, **arguments)
        np.testing.assert_allclose(fitted.flat_parameters, expected.flat_parameters, atol=1e-4)
    found = fitted.evaluate_ranking(frame, history=frame, items=frame.where("shelf < 'shelf 3'"))
    assert found == pytest.approx(fitted.evaluate_ranking(log, history=log, items=log[log.shelf < "shelf 3"]), abs=1e-3)


class Arrival:
    """Notes each process that unpickles it."""

    def __init__(self, path):
        self.path = path

    def __setstate__(self, state):
        self.path = state["path"]
        with open(self.path, "a") as file:
            print(os.getpid(), file=file)

    def __deepcopy__(self, memo):
        return self


def test_a_module_reaches_a_process_once_and_its_rounds_hold_only_what_is_trained(cluster, tmp_path):
    from torch import nn, optim

    from sparktrain.torch import TorchModel

    class Started(st.Callback):
        def on_fit_start(self, context):
            (tmp_path / "arrivals").write_text("")  # The checks before it carried no weights.

    module = nn.Sequential(nn.Linear(4, 600).requires_grad_(False), nn.Dropout(), nn.Linear(600, 3))
    module.arrival, model = Arrival(tmp_path / "arrivals"), TorchModel(module, micro_batch_size=4)
    options = {"num_workers": 8, "batch_size": 10, "averaging_frequency": 2, "repartition": False}
    options["optimizer"] = optim.RMSprop(module.parameters(), lr=1e-3, momentum=0.5)
    fitted = master(callbacks=[Started()], **options).fit(
        model, frame := frame_of(cluster, X, Y, sizes=[50] * 8), epochs=1
    )
    processes = (tmp_path / "arrivals").read_text().split()
    assert len(fitted.rounds) == 3 and len(processes) == len(set(processes)) >= 2
    assert fitted.state.parameters.size == 600 * 3 + 3
    parts = [pd.DataFrame(part, columns=frame.columns) for part in frame.rdd.glom().collect()]
    on_threads = wrapper(**options).fit(model, parts, epochs=1)
    np.testing.assert_allclose(fitted.flat_parameters, on_threads.flat_parameters, atol=1e-5)


SLOW_LIBRARY = """
import os, time
import torch

for _ in range(600 if "SPARK_LOCAL_DIRS" in os.environ else 0):  # On an executor.
    if os.path.exists({flag!r}):
        break
    time.sleep(0.1)
else:
    assert "SPARK_LOCAL_DIRS" not in os.environ, "no row was read during the import"

class Net(torch.nn.Linear):
    pass
"""


def test_a_modules_libraries_load_while_the_rows_are_read(cluster, tmp_path, monkeypatch):
    from sparktrain.torch import TorchModel

    (folder := tmp_path / "site-packages").mkdir()
    (folder / "slow_library.py").write_text(SLOW_LIBRARY.format(flag=(flag := str(tmp_path / "read"))))
    monkeypatch.syspath_prepend(folder)
    model = TorchModel(__import__("slow_library").Net(4, 3))

    def noting(row):
        open(flag, "a").close()
        return row

    plain = frame_of(cluster, X, Y)
    frame = cluster.createDataFrame(plain.rdd.map(noting), plain.schema)
    with pytest.raises(st.TrainingError, match="The model needs the module 'slow_library'"):
        brief_master().fit(model, frame, epochs=1)
    assert not os.path.exists(flag)
    cluster.sparkContext.addPyFile(str(folder / "slow_library.py"))
    assert brief_master().fit(model, frame, epochs=1).history[0]["examples"] == len(X)
