import sys
import threading

import numpy as np
import pytest
from pyspark import TaskContext
from support import blobs, frame_of, master
from threadpoolctl import threadpool_info

import sparktrain as st


@pytest.fixture(scope="module")
def frame(spark):
    return frame_of(spark, *blobs(120))


def fit(frame, **options):
    return master(batch_size=10, averaging_frequency=3, **options).fit(st.LogisticRegression(), frame, epochs=1)


@pytest.mark.any_spark
def test_hooks_run_in_order_on_the_live_minibatch_and_model(frame):
    class Flip(st.TrainingHook):
        def pre_update(self, minibatch, model):
            minibatch.labels = 1 - minibatch.labels

    class Set(st.TrainingHook):
        def __init__(self, value):
            self.value = value

        def post_update(self, minibatch, model):
            model.named_parameters["bias_0"][:] = self.value

    np.testing.assert_allclose(fit(frame, hooks=[Flip()]).flat_parameters, -fit(frame).flat_parameters, atol=1e-6)
    assert fit(frame, hooks=[Set(1), Set(2)]).flat_parameters[-1] == 2


def test_each_round_has_a_fresh_hook_and_unspoiled_rows(frame):
    class Spoil(st.TrainingHook):
        calls = 0

        def post_update(self, minibatch, model):
            self.calls += 1
            assert self.calls <= 3
            assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {1}
            minibatch.features[:] = np.nan

    hook = Spoil()
    fitted = master(batch_size=10, averaging_frequency=3, hooks=[hook]).fit(st.LinearSVC(), frame, epochs=2)
    assert np.isfinite(fitted.flat_parameters).all()
    assert hook.calls == 0


def test_a_retried_task_changes_nothing(frame, tmp_path):
    fired = tmp_path / "fired"

    class Noise(st.TrainingHook):
        def pre_update(self, minibatch, model):
            minibatch.features = minibatch.features + model.random.normal(size=minibatch.features.shape)

    class FailFirstAttempt(st.TrainingHook):
        def post_update(self, minibatch, model):
            if TaskContext.get().partitionId() == 1 and TaskContext.get().attemptNumber() == 0:
                fired.touch()
                raise RuntimeError("injected fault")

    disturbed, clean = (
        fit(frame, hooks=hooks, listeners=[st.ScoreListener(every=1)])
        for hooks in ([Noise(), FailFirstAttempt()], [Noise()])
    )
    assert fired.exists()
    np.testing.assert_array_equal(disturbed.flat_parameters, clean.flat_parameters)
    assert disturbed.history == clean.history
    assert [each.data for each in disturbed.records.updates] == [each.data for each in clean.records.updates]


@pytest.mark.any_spark
def test_records_reach_the_router_once_and_in_order(frame):
    storage, heard = st.StatsStorage(), []
    lock = threading.Lock()

    class OnDriver(st.TrainingListener):  # It holds a lock, and so must stay on the driver.
        def on_result(self, result):
            with lock:
                heard.append(("result", result.rows))

    storage.subscribe(lambda kind, record: heard.append((kind, record.worker_id)))
    fitted = fit(frame, listeners=[st.ScoreListener(every=3), OnDriver()], router=storage)
    assert fitted.records is storage
    once = [(kind, worker) for kind in ("meta_data", "static_info") for worker in (0, 1)]
    assert heard == once + [("updates", 0), ("updates", 1), ("result", 60)] * 2
    assert isinstance(storage.meta_data[0], st.StorageMetaData)
    assert [each.data["step"] for each in storage.updates] == [3, 3, 6, 6]


@pytest.mark.any_spark
def test_stats_say_where_each_rounds_time_went(frame):
    class Straggle(st.TrainingHook):
        def post_update(self, minibatch, model):
            threading.Event().wait(0.05 * TaskContext.get().partitionId())

    stats = fit(frame, hooks=[Straggle()]).stats
    for number in (1, 2):
        assert stats.seconds("total", round=number, worker=1) >= stats.seconds("hooks", round=number, worker=1) >= 0.15
        assert stats.seconds("map_partitions", round=number) >= 0.15
        phases = {event.phase for event in stats.events if event.round == number and event.worker is None}
        assert phases == {"broadcast", "map_partitions", "aggregate", "process_params"}
    assert stats.to_pandas().query("phase == 'gradient'").rows.sum() == 120
    assert "ingest" in str(stats)
    assert fit(frame, collect_training_stats=False).stats.events == []


def test_a_hook_that_raises_once_changes_nothing_and_one_that_always_does_is_quoted(spark, frame, tmp_path):
    class Broken(st.TrainingHook):
        def __init__(self, is_once):
            self.is_once = is_once

        def pre_update(self, minibatch, model):
            is_there = minibatch.position[::2] == (1, 0) and TaskContext.get().partitionId() == 1
            if is_there and not (self.is_once and (tmp_path / "fired").exists()):
                (tmp_path / "fired").touch()
                raise KeyError("no such thing")

    def run(*hooks):
        return master(batch_size=10, averaging_frequency=3, hooks=hooks).fit(st.LogisticRegression(), frame, epochs=2)

    disturbed, clean = run(Broken(is_once=True)), run()
    assert (tmp_path / "fired").exists()
    np.testing.assert_array_equal(disturbed.flat_parameters, clean.flat_parameters)
    assert disturbed.rounds == clean.rounds
    with pytest.raises(st.TrainingError, match=r"^Python code failed on an executor with KeyError: 'no such thing'"):
        run(Broken(is_once=False))
    assert spark.range(3).count() == 3


def test_an_unpicklable_hook_is_named(frame):
    class Guarded(st.TrainingHook):
        def __init__(self):
            self.lock = threading.Lock()

    with pytest.raises(TypeError, match=r"hook Guarded.*cannot be pickled.*lock"):
        fit(frame, hooks=[Guarded()])


HOOK_MODULE = """
import sparktrain as st

class Pin(st.TrainingHook):
    def post_update(self, minibatch, model):
        model.flat_parameters[-1] = 7
"""


def driver_only(monkeypatch, folder, name):
    folder.mkdir()
    (folder / f"{name}.py").write_text(HOOK_MODULE)
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    return __import__(name)


def test_a_hook_from_the_users_own_module_is_shipped(frame, tmp_path, monkeypatch):
    module = driver_only(monkeypatch, tmp_path / "project", "my_hooks")
    assert fit(frame, hooks=[module.Pin()]).flat_parameters[-1] == 7


def test_a_library_that_executors_lack_is_named_and_the_advice_works(spark, frame, tmp_path, monkeypatch):
    module = driver_only(monkeypatch, tmp_path / "site-packages", "their_hooks")
    with pytest.raises(st.TrainingError, match=r"hook Pin.*module 'their_hooks'.*addPyFile"):
        fit(frame, hooks=[module.Pin()])
    spark.sparkContext.addPyFile(module.__file__)
    assert fit(frame, hooks=[module.Pin()]).flat_parameters[-1] == 7
