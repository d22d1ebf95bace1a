"""Executors that die or are taken away, on a cluster with dynamic allocation."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from pyspark.sql import functions as F
from sessions import own_session
from support import blobs, frame_of, kill_own_executor, master, wait_for_executors, wait_until

import sparktrain as st
from sparktrain.spark import jvm

pytestmark = pytest.mark.cluster
SETTINGS = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.minExecutors": "2",
    "spark.deploy.maxExecutorRetries": "-1",
    "spark.executor.heartbeatInterval": "2s",
}


@pytest.fixture(scope="module")
def cluster():
    with own_session("local-cluster[2,1,1024]", **SETTINGS) as session:
        yield session


@pytest.fixture
def frame(cluster):
    """Its rows come through a shuffle, and so in no fixed order."""
    wait_for_executors(cluster)
    return frame_of(cluster, *blobs(400, classes=3), sizes=[100] * 4).repartition(2, F.hash("features"))


class Where(st.TrainingListener):
    def on_round_end(self, worker):
        worker.router.put_update(worker.record("where", (worker.round, os.environ["SPARK_LOCAL_DIRS"])))


def fit(frame, listeners=(), **options):
    options = {"outer_optimizer": st.Muon(), "listeners": [Where(), *listeners], **options}
    trainer = master(num_workers=4, batch_size=10, averaging_frequency=3, **options)
    return trainer.fit(st.MLPClassifier(hidden_layer_sizes=[8]), frame, validation=0.1, epochs=2)


_undisturbed = []


def fit_and_compare(frame, **options):
    _undisturbed[:] = _undisturbed or [fit(frame)]
    fitted = fit(frame, **options)
    np.testing.assert_allclose(fitted.flat_parameters, _undisturbed[0].flat_parameters, atol=1e-6)
    assert [each["examples"] for each in fitted.rounds] == [each["examples"] for each in _undisturbed[0].rounds]
    return fitted


def placement(fitted, round):
    return Counter(each.data[1] for each in fitted.records.updates if each.data[0] == round)


def own_executors():
    children = psutil.Process().children(recursive=True)
    return [each for each in children if each.status() != "zombie" and "--executor-id" in each.cmdline()]


def test_an_executor_that_is_still_starting_has_its_host(cluster):
    wait_for_executors(cluster)
    assert {each.split("_")[1] for each in jvm.executor_slots(cluster.sparkContext)} == {"127.0.0.1"}


def test_a_running_session_is_never_taken_for_a_new_one(cluster):
    with pytest.raises(AssertionError, match="still running"), own_session("local[1]"):
        pass


def test_an_executor_killed_in_a_round_changes_nothing_and_the_shards_spread_again(cluster, frame, tmp_path):
    fired = tmp_path / "fired"

    class Kill(st.TrainingListener):
        def on_step(self, worker):
            if (worker.round, worker.worker) == (2, 3):
                kill_own_executor(fired)

    class AwaitReplacement(st.Callback):
        def on_round_end(self, context):
            if context.round == 3:
                wait_for_executors(cluster)

    fitted = fit_and_compare(frame, listeners=[Kill()], callbacks=[AwaitReplacement()])
    assert not psutil.pid_exists(int(fired.read_text()))
    first, last = placement(fitted, 1), placement(fitted, 6)
    assert list(last.values()) == [2, 2]
    assert len(first.keys() & last.keys()) == 1
    assert not [path for folder in last for path in Path(folder).glob("sparktrain-*")]


def test_executors_that_go_between_rounds_change_nothing(cluster, frame):
    """Spark takes one away as dynamic allocation does, and later another is killed."""
    context = cluster.sparkContext

    class Remove(st.Callback):
        def on_round_end(self, fit):
            before = jvm.executor_ids(context).split()
            if fit.round == 1:
                ids = context._jvm.PythonUtils.toSeq(before[:1])
                assert not context._jsc.sc().schedulerBackend().killExecutors(ids, False, False, False).isEmpty()
                wait_until(lambda: before[0] not in jvm.executor_ids(context).split())
            if fit.round == 4:
                min(own_executors(), key=psutil.Process.create_time).kill()

    fitted = fit_and_compare(frame, callbacks=[Remove()])
    assert len(placement(fitted, 1)) == 2
    assert not placement(fitted, 1).keys() & placement(fitted, 6).keys()


def test_a_sort_with_ties_and_a_result_in_parts_survive_lost_executors(cluster, frame, monkeypatch):
    """The executors are killed once the driver has fetched the first part of a worker's result."""
    only, killed = jvm.only, []

    def kill_before_second_part(rdd, partitions):
        if is_armed and list(partitions) == [1] and not killed:
            killed.extend(own_executors())
            for executor in killed:
                executor.kill()
        return only(rdd, partitions)

    class Arm(st.Callback):
        def on_fit_start(self, context):
            is_armed.append(True)

    def fit(*callbacks):
        trainer = master(
            batch_size=100, averaging_frequency=1, shuffle_limit=0, optimizer=st.Adam(), callbacks=list(callbacks)
        )
        tied = frame.repartition(6).sortWithinPartitions("label")
        return trainer.fit(st.MLPClassifier(hidden_layer_sizes=[1700] * 2), tied, epochs=1).flat_parameters

    is_armed = []
    monkeypatch.setattr(jvm, "only", kill_before_second_part)
    np.testing.assert_array_equal(fit(), fit(Arm()))
    assert killed


def test_a_source_that_changed_is_not_trained_on(cluster, frame, tmp_path):
    changed = F.udf(lambda label: (label + (tmp_path / "changed").exists()) % 3, "long")

    class Change(st.Callback):
        def on_round_end(self, context):
            if context.round == 1:
                (tmp_path / "changed").touch()
                own_executors()[0].kill()

    with pytest.raises(st.DataError, match=r"rebuilt worker .* and got other rows"):
        fit(frame_of(cluster, *blobs(400, classes=3)).withColumn("label", changed("label")), callbacks=[Change()])


def test_allreduce_with_dynamic_allocation_is_refused_before_the_data_is_read(cluster):
    unreadable = cluster.range(9).withColumn("label", F.raise_error("read").cast("long"))
    with pytest.raises(st.TrainingError, match=r'dynamic allocation. Use exchange="tree"'):
        fit(unreadable, exchange="allreduce")
