import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pyspark import InheritableThread
from support import Crash, blobs, brief_master, frame_of, leftovers, master, press_ctrl_c, wait_until, wrapper

import sparktrain as st
from sparktrain.spark.shards.merge_tree import Tree
from sparktrain.spark.shards.placement import spread


@pytest.fixture(scope="module")
def frame(spark):
    return frame_of(spark, *blobs(120))


def fit(frame, options=None, **arguments):
    trainer = master(**{"batch_size": 10, "averaging_frequency": 3, **(options or {})})
    return trainer.fit(st.LogisticRegression(), frame, epochs=2, **arguments)


@pytest.fixture(scope="module")
def undisturbed(frame):
    return fit(frame)


def test_a_fit_resumes_from_a_uri_and_then_warm_starts(frame, undisturbed, tmp_path, caplog):
    with pytest.raises(SystemError):
        fit(frame, {"checkpoint_every": 1, "callbacks": [Crash(4)]}, checkpoint_dir=tmp_path.as_uri())
    damaged = next((tmp_path / "round-00000003").glob("*.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    resumed = fit(frame, checkpoint_dir=tmp_path.as_uri(), resume=True)
    np.testing.assert_array_equal(resumed.flat_parameters, undisturbed.flat_parameters)
    assert "round-00000003 is passed over" in caplog.text
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["1", "2", "4"]
    assert brief_master().fit(resumed, frame, epochs=1).history[0]["loss"] < resumed.history[0]["loss"]


def test_a_fit_with_a_validation_fraction_resumes_on_other_partitions(spark, tmp_path):
    x, y = (np.concatenate([each] * 3) for each in blobs(40))
    arguments = {"validation": 0.2, "checkpoint_dir": tmp_path, "resume": True}
    with pytest.raises(SystemError):
        wrapper(averaging_frequency=3, checkpoint_every=1, callbacks=[Crash(4)]).fit(
            st.LogisticRegression(), (x, y), epochs=2, **arguments
        )
    assert len(fit(frame_of(spark, x[::-1], y[::-1], sizes=[7, 0, 113]), **arguments).history) == 2


def test_two_fits_share_a_session(frame, undisturbed):
    meeting = threading.Barrier(2)

    class Meet(st.Callback):
        def on_round_end(self, context):
            meeting.wait(60)

    with ThreadPoolExecutor(2) as pool:
        same, other = pool.map(lambda seed: fit(frame, {"seed": seed, "callbacks": [Meet()]}), (0, 1))
    np.testing.assert_array_equal(same.flat_parameters, undisturbed.flat_parameters)
    assert not np.array_equal(other.flat_parameters, same.flat_parameters)


def test_ctrl_c_cancels_the_fits_jobs_and_no_others(spark, frame, tmp_path):
    context, driver, counted = spark.sparkContext, os.getpid(), []
    before, handler = leftovers(spark), signal.getsignal(signal.SIGINT)

    def hold(row):
        (tmp_path / "holding").touch()
        while not (tmp_path / "release").exists():
            time.sleep(0.05)
        return row

    class Interrupt(st.TrainingHook):
        def pre_update(self, minibatch, model):
            press_ctrl_c(driver, tmp_path / "pressed")

    other = InheritableThread(lambda: counted.append(context.range(1, numSlices=1).map(hold).count()))
    other.start()
    wait_until((tmp_path / "holding").exists)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(frame, {"hooks": [Interrupt()], "num_workers": 1})
        wait_until(lambda: len(context.statusTracker().getActiveJobsIds()) == 1, 20)
    finally:
        (tmp_path / "release").touch()
    other.join()
    assert counted == [1]
    assert leftovers(spark) <= before
    assert signal.getsignal(signal.SIGINT) is handler
    assert not context.getJobTags()


@pytest.mark.parametrize(
    ("tree", "leaves", "widths"),
    [
        (Tree(2), 4, []),
        (Tree(2), 32, [5]),
        (Tree(1), 32, []),
        (Tree(3), 64, [16, 4]),
        (Tree(2, 8, 4), 32, [4]),
        (Tree(1, 8, 4), 32, [4]),
        (Tree(2, 3, 1), 4, [1]),
    ],
)
def test_the_tree_sends_the_driver_no_more_than_it_can_take(tree, leaves, widths):
    assert tree.widths(leaves) == widths


@pytest.mark.parametrize(("megabytes", "is_enough"), [(100, True), (50, False)])
def test_each_remedy_for_a_result_that_is_too_large_works(megabytes, is_enough):
    with pytest.raises(st.TrainingError) as caught:
        Tree.within_limit(megabytes * 2**20, 2, 4, 10**7, 2 * 10**7)
    advised = int(re.search(r"maxResultSize=(\d+)m", str(caught.value))[1])
    assert Tree.within_limit(advised * 2**20, 2, 4, 10**7, 2 * 10**7).most_roots >= 1
    assert ("average_optimizer_state=False" in str(caught.value)) == is_enough
    if is_enough:
        assert Tree.within_limit(megabytes * 2**20, 2, 4, 10**7, 0).most_roots >= 1


@pytest.mark.parametrize(
    ("homes", "slots", "expected"),
    [
        ("aaaa", {"a": 1, "b": 1}, "aabb"),
        ("abab", {"a": 1, "b": 1}, "abab"),
        ("aaa", {"a": 4, "b": 4}, "aaa"),
        ("xaxaxa", {"a": 1, "b": 2}, "bababb"),
    ],
)
def test_shards_are_spread_with_the_fewest_moves(homes, slots, expected):
    assert "".join(spread(list(homes), slots)) == expected
