"""The allreduce exchange and the parameter server with more workers, in a session that encrypts its own traffic."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from pyarrow import flight
from sessions import own_session
from support import (
    FLINK_LABELS,
    FLINK_ROWS,
    FLINK_WEIGHTS,
    blobs,
    frame_of,
    leftovers,
    listening,
    master,
    server_master,
)

import sparktrain as st
from sparktrain.paramserver import FTRL
from sparktrain.torch import TorchModel

pytestmark = pytest.mark.cluster
MLP = st.MLPClassifier(hidden_layer_sizes=[7])


@pytest.fixture(scope="module")
def session():
    with own_session("local[5]", **{"spark.authenticate": "true", "spark.network.crypto.enabled": "true"}) as spark:
        yield spark


@pytest.fixture(scope="module")
def frame(session):
    return frame_of(session, *blobs(303, classes=3))


def fit(frame, model=MLP, **options):
    trainer = master(**{"batch_size": 10, "averaging_frequency": 4, **options})
    return trainer.fit(model, frame, epochs=2, validation=None if "repartition" in options else 0.1)


@pytest.fixture(scope="module")
def tree(frame):
    return fit(frame)


def compare(frame, model=MLP, *, tree=None, **options):
    tree, fitted = tree or fit(frame, model, **options), fit(frame, model, exchange="allreduce", **options)
    for mine, theirs in zip(fitted.state.values, tree.state.values, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-6)
    assert fitted.history == [pytest.approx(each) for each in tree.history]
    return fitted


@pytest.mark.parametrize("workers", [1, 3, 5])
def test_it_gives_the_trees_model(frame, workers):
    compare(frame, num_workers=workers, averaging_frequency=15 // workers)


def test_a_model_with_fewer_parameters_than_workers(session):
    x, y = blobs(100, width=1)
    compare(frame_of(session, x, y.astype(float)), st.LinearRegression(), num_workers=5)


def test_partitions_of_10000_100_and_1_rows_use_each_row_once(session):
    frame = frame_of(session, *blobs(10_101), sizes=[10_000, 100, 1])
    fitted = compare(frame, repartition=False, batch_size=64, averaging_frequency=20)
    assert [each["examples"] for each in fitted.history] == [10_101] * 2


def test_a_torch_module_with_batch_norm_and_dropout(frame):
    nn = torch.nn
    module = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 3))
    assert compare(frame, TorchModel(module)).state.counters.min() > 0


def test_the_servers_speak_only_tls(frame, tree):
    class Knock(st.Callback):
        def on_round_end(self, context):
            for port in listening() - before if context.round == 1 else ():
                options, location = flight.FlightCallOptions(timeout=5), f"//127.0.0.1:{port}"
                with pytest.raises(flight.FlightUnavailableError):
                    flight.connect(f"grpc:{location}").list_actions(options)
                with pytest.raises(flight.FlightUnauthenticatedError):
                    flight.connect(f"grpc+tls:{location}", disable_server_verification=True).list_actions(options)
                knocked.append(port)

    before, knocked = listening(), []
    compare(frame, tree=tree, callbacks=[Knock()])
    assert len(knocked) == 3


def test_a_frozen_worker_is_noticed_within_the_timeout(frame, tree, tmp_path, caplog):
    class Freeze(st.TrainingListener):
        def on_step(self, context):
            if (context.round, context.worker) == (3, 1) and not (tmp_path / "fired").exists():
                (tmp_path / "fired").touch()
                os.kill(os.getpid(), signal.SIGSTOP)

    compare(frame, tree=tree, listeners=[Freeze()], timeout=4)
    assert "was silent for 4 seconds" in caplog.text


def test_workers_without_their_shards_fill_them(session, frame, tree, caplog):
    class Remove(st.Callback):
        def on_fit_start(self, context):
            (folder,) = (each for each in leftovers(session) if isinstance(each, Path) and "sparktrain-" in each.name)
            shutil.rmtree(folder / "1")

    before = leftovers(session)
    with caplog.at_level("INFO", "sparktrain"):
        compare(frame, tree=tree, callbacks=[Remove()])
    assert "without their shards" in caplog.text
    assert leftovers(session) <= before


@pytest.mark.parametrize(("workers", "servers"), [(3, 2), (5, 5)])
def test_the_parameter_server_reproduces_flinks_weights(session, workers, servers):
    trainer = server_master(num_workers=workers, num_servers=servers, batch_size=10, updater=FTRL(reduction="mean"))
    frame = frame_of(session, FLINK_ROWS, FLINK_LABELS)
    fitted = trainer.fit(st.LogisticRegression(fit_intercept=False), frame, epochs=100, normalize="none")
    np.testing.assert_allclose(fitted.flat_parameters, FLINK_WEIGHTS, atol=1e-4)


def test_a_server_worker_with_only_validation_rows_keeps_in_step(session):
    x, y = blobs(9000)
    train, validation = frame_of(session, x[:40], y[:40], sizes=[39, 0, 1]), frame_of(session, x, y)
    fitted = server_master(repartition=False).fit(st.LogisticRegression(), train, validation=validation, epochs=2)
    assert fitted.history[-1]["val_loss"] == pytest.approx(fitted.evaluate((x, y))["loss"], rel=1e-5)
