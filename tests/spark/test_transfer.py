"""Rounds in 8 bits, and the automatic exchange."""

import itertools
import shutil
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pytest
from support import Crash, blobs, frame_of, leftovers, master

import sparktrain as st
from sparktrain.algorithms.averaging import quantizing
from sparktrain.algorithms.averaging.transfer import PackedResult, Transfer, merged
from sparktrain.algorithms.base import Problem
from sparktrain.models.signature import Signature
from sparktrain.spark.shards.merge_tree import Tree

pytestmark = pytest.mark.any_spark
RANDOM = np.random.default_rng(0)


def restored(codes, scales):
    quantizing.add_to(total := np.zeros(len(codes), np.float32), codes, scales, 1)
    return total


@pytest.mark.parametrize("length", [0, 1, 256, 70_001])
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_a_value_is_within_half_a_step_of_its_own_block(length, dtype):
    sizes = 10.0 ** (np.arange(length) // 256 % 20 - 15)
    values = (RANDOM.uniform(-1, 1, length) * sizes).astype(np.float32)
    assert (np.abs(restored(*quantizing.linear(values, dtype)) - values) <= 0.51 * sizes / np.iinfo(dtype).max).all()


def test_zeros_stay_and_what_is_not_finite_is_not_hidden():
    assert not restored(*quantizing.linear(np.zeros(300, np.float32), np.int8)).any()
    assert not restored(*quantizing.logarithmic(np.zeros(300, np.float32), RANDOM)).any()
    for bad in (np.nan, np.inf):
        values = np.array([1, bad, 2], np.float32)
        assert not np.isfinite(restored(*quantizing.linear(values, np.int8))).all()
        assert not np.isfinite(restored(*quantizing.logarithmic(values, RANDOM))).all()


def test_squares_keep_their_size_over_eight_decades_without_bias():
    values = np.tile(10 ** RANDOM.uniform(-12, -4, 256), 256).astype(np.float32)
    ratios = restored(*quantizing.logarithmic(values, RANDOM)) / values
    assert ratios.min() > 8 / 9 and ratios.max() < 9 / 8
    assert np.abs(ratios.reshape(256, -1).mean(axis=0) - 1).max() < 0.015


def test_merging_gives_the_same_bits_in_any_order():
    transfer, groups = Transfer(["linear", "logarithmic"]), Tree(depth=3).groups(range(60))
    assert {len(each) for each in groups} == {4, 20}
    results = []
    for worker in range(60):
        change, slots = RANDOM.normal(size=300).astype(np.float32), RANDOM.random((2, 300), np.float32)
        results.append((worker % 4, change, transfer.of_change(change, slots, 0, worker)))
    empty, merge = st.ParameterAveragingTrainingResult(), partial(merged, transfer, groups, 0)
    leaves = [PackedResult(empty, {(worker,): (rows, packed)}) for worker, (rows, _, packed) in enumerate(results)]
    means = [transfer.mean(reduce(merge, (leaves[at] for at in RANDOM.permutation(60))).weighted) for _ in range(5)]
    for one, other in itertools.pairwise(means):
        assert all(map(np.array_equal, one, other))
    exact = np.average([each[1] for each in results], axis=0, weights=[each[0] for each in results])
    np.testing.assert_allclose(means[0][0], exact, atol=0.02)


class Own(st.Adam):
    pass


@pytest.mark.parametrize(
    ("width", "options", "slots"),
    [
        (1900, {}, None),
        (2100, {"averaging_frequency": 50}, ["rebuilt", "logarithmic"]),
        (2100, {"averaging_frequency": 5, "optimizer": st.Adam()}, ["linear", "logarithmic"]),
        (2100, {"optimizer": "auto"}, ["rebuilt", "logarithmic"]),
        (2100, {"optimizer": Own()}, ["exact", "exact"]),
        (2100, {"optimizer": st.Rprop()}, ["exact", "exact"]),
        (2100, {"average_optimizer_state": False}, []),
        (2100, {"hooks": [st.TrainingHook()]}, None),
        (2100, {"transfer_dtype": "float32"}, None),
    ],
)
def test_what_travels_follows_from_the_sizes(width, options, slots):
    model = st.MLPClassifier(hidden_layer_sizes=[width] * 2)
    problem = Problem(model=model, signature=Signature.of_numbers(4, 2), rows=100_000, workers=2)
    transfer = master(**{"optimizer": st.Adam(), **options}).plan(problem).transfer
    assert (transfer and transfer.slots) == slots


@pytest.fixture(scope="module")
def frame(spark):
    return frame_of(spark, *blobs(240, classes=3))


def fit(frame, arguments=None, **options):
    options = {"batch_size": 10, "averaging_frequency": 6, "optimizer": st.Adam(learning_rate=0.02), **options}
    return master(**options).fit(st.MLPClassifier(hidden_layer_sizes=[70]), frame, epochs=2, **arguments or {})


@pytest.mark.parametrize("exchange", ["tree", "allreduce"])
def test_int8_is_close_to_float32_and_resumes_exactly(frame, exchange, tmp_path):
    exact, packed = (fit(frame, exchange=exchange, transfer_dtype=each) for each in ("auto", "int8"))
    assert [each.config["transfer_dtype"] for each in (exact, packed)] == ["float32", "int8"]
    assert 0 < np.abs(packed.flat_parameters - exact.flat_parameters).mean() < 0.003
    options = {"exchange": exchange, "transfer_dtype": "int8", "checkpoint_every": 1}
    with pytest.raises(SystemError):
        fit(frame, {"checkpoint_dir": tmp_path}, callbacks=[Crash(4)], **options)
    resumed = fit(frame, {"checkpoint_dir": tmp_path, "resume": True}, **{**options, "transfer_dtype": "auto"})
    np.testing.assert_array_equal(resumed.flat_parameters, packed.flat_parameters)


def test_a_worker_that_runs_again_apart_from_its_group_changes_no_bit(spark, frame):
    class Remove(st.Callback):
        def on_round_end(self, context):
            (folder,) = (each for each in leftovers(spark) if isinstance(each, Path) and "sparktrain-" in each.name)
            shutil.rmtree(folder / "3")

    options = {"num_workers": 6, "transfer_dtype": "int8"}
    assert Tree(depth=2).groups(range(6)) == [[0, 2, 4], [1, 3, 5]]
    disturbed = fit(frame, callbacks=[Remove()], **options)
    np.testing.assert_array_equal(disturbed.flat_parameters, fit(frame, **options).flat_parameters)


def test_a_round_that_diverges_in_int8_is_not_committed(frame):
    with pytest.raises(st.DivergenceError, match="round 1"):
        fit(frame, transfer_dtype="int8", optimizer=st.SGD(learning_rate=1e30))


def test_the_automatic_exchange_is_allreduce_where_it_pays_and_works(frame, caplog, leaves_nothing):
    chosen = fit(frame, exchange="auto", transfer_dtype="int8")
    closed = fit(frame, exchange="auto", transfer_dtype="int8", bind_address="192.0.2.1")
    few_rounds = fit(frame, exchange="auto")
    assert [each.config["exchange"] for each in (chosen, closed, few_rounds)] == ["allreduce", "tree", "tree"]
    assert "could not meet" in caplog.text
    np.testing.assert_allclose(closed.flat_parameters, chosen.flat_parameters, atol=0.03)
