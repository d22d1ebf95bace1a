"""A cluster that starts with one executor and may grow to four, and packages that its executors lack."""

import importlib
import os
import threading
import time
from collections import Counter

import numpy as np
import pytest
from sessions import own_session
from support import blobs, frame_of, master, wait_for_executors, wait_until, wrapper

import sparktrain as st
from sparktrain.report.advice import advice
from sparktrain.report.timing import Timing

pytestmark = pytest.mark.cluster
SETTINGS = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.initialExecutors": "1",
    "spark.dynamicAllocation.maxExecutors": "4",
    "spark.dynamicAllocation.executorIdleTimeout": "1h",
    "spark.executor.cores": "1",
    "spark.executor.memory": "512m",
    "spark.locality.wait": "30s",
}
X, Y = blobs(4000)


@pytest.fixture(scope="module")
def cluster():
    with own_session("local-cluster[4,1,512]", **SETTINGS) as session:
        yield session


def test_a_fit_grows_to_four_executors_and_leaves_one_that_turns_slow(cluster, tmp_path):
    slow, grown = tmp_path / "slow", tmp_path / "grown"

    class Where(st.TrainingListener):
        def on_step(self, worker):
            is_slow = slow.exists() and slow.read_text() == os.environ["SPARK_LOCAL_DIRS"]
            wait_until(grown.exists)  # The first round lasts, and its waiting tasks make Spark ask for executors.
            time.sleep(1.5 if is_slow else 0.1)

        def on_round_end(self, worker):
            worker.router.put_update(worker.record("where", (worker.round, os.environ["SPARK_LOCAL_DIRS"])))

    def placement(round):
        return Counter(each.data[1] for each in router.updates if each.data[0] == round)

    class Steer(st.Callback):
        def on_round_end(self, context):
            if context.round == 3:
                slow.write_text(min(placement(3)))

    wait_for_executors(cluster, 1)
    threading.Thread(target=lambda: (wait_for_executors(cluster, 4), grown.touch()), daemon=True).start()
    router, options = st.StatsStorage(), {"batch_size": 1000, "averaging_frequency": 1}
    trainer = master(num_workers="auto", listeners=[Where()], callbacks=[Steer()], router=router, **options)
    fitted = trainer.fit(st.LogisticRegression(), frame_of(cluster, X, Y, sizes=[4000]), epochs=7)
    assert fitted.config["num_workers"] == len(placement(3)) == 4
    assert len(placement(7)) == 3 and slow.read_text() not in placement(7)
    assert any("on 127.0.0.1 was much slower" in each for each in advice(fitted, Timing.of(fitted.stats)))
    expected = wrapper(num_workers=4, **options).fit(st.LogisticRegression(), (X, Y), epochs=7)
    np.testing.assert_allclose(fitted.flat_parameters, expected.flat_parameters, atol=1e-6)


HOOKS = """
import importlib.resources, os, pathlib
import sparktrain as st

FOLDER = pathlib.Path(__file__).parent / "data"
offset = 0

class Pin(st.TrainingHook):
    def post_update(self, minibatch, model):
        beside = open(os.path.join(os.path.dirname(__file__), "data", "bias.txt")).read()
        resource = (importlib.resources.files(__package__) / "data/bias.txt").read_text()
        assert beside == resource == (FOLDER / "bias.txt").read_text() and "sparktrain_package" in __file__
        model.named_parameters["bias_0"][:] = float(beside) + offset
"""


def test_a_users_package_brings_its_data_files_as_they_are_at_each_fit(cluster, tmp_path, monkeypatch):
    (tmp_path / "own/data").mkdir(parents=True)
    (tmp_path / "own/__init__.py").touch()
    (tmp_path / "own/hooks.py").write_text(HOOKS)
    monkeypatch.syspath_prepend(tmp_path)
    hooks, frame = importlib.import_module("own.hooks"), frame_of(cluster, X[:40], Y[:40])
    for bias, hooks.offset in ((0.25, 0), (0.5, 1)):
        (tmp_path / "own/data/bias.txt").write_text(str(bias))
        trainer = master(hooks=[hooks.Pin()], averaging_frequency=99, optimizer=st.SGD())
        assert trainer.fit(st.LogisticRegression(), frame, epochs=1).named_parameters["bias_0"] == bias + hooks.offset
