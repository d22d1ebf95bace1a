from functools import reduce
from itertools import permutations

import numpy as np
import pytest
from support import planned

import sparktrain as st
from sparktrain import ParameterAveragingTrainingResult as Result
from sparktrain.training.state import State

KINDS = ("listener_meta_data", "listener_static_info", "listener_updates")


def worker_result(worker, rows):
    random, stats = np.random.default_rng(worker), st.SparkTrainingStats()
    stats.add("total", 0.0, 1.0, 1, worker)
    records = {kind: [st.Persistable(run_id="r", type_id=kind, worker_id=worker, timestamp=0)] for kind in KINDS}
    if not rows:
        return Result(training_stats=stats, **records)
    return Result(
        rows=rows,
        parameters=random.normal(size=50).astype(np.float32),
        updater_state=random.random((2, 50), np.float32),
        buffers=random.random(3, np.float32),
        counters=np.array([2**60 + worker]),
        score=random.random(),
        training_stats=stats,
        **records,
    )


def test_every_grouping_gives_the_mean_by_rows_and_each_record_once():
    results = [worker_result(worker, rows) for worker, rows in enumerate([1000, 7, 0, 1])]
    full = [result for result in results if result.rows]
    for a, b, c, d in permutations(results):
        for merged in (reduce(Result.merge, [a, b, c, d], Result()), a.merge(b).merge(c.merge(d))):
            assert merged.rows == 1008
            for name in ("parameters", "updater_state", "buffers", "score"):
                expected = np.average([getattr(each, name) for each in full], axis=0, weights=[1000, 7, 1])
                np.testing.assert_allclose(getattr(merged, name), expected, rtol=1e-13)
            assert merged.counters.tolist() == [2**60 + 3]
            assert sorted(event.worker for event in merged.training_stats.events) == [0, 1, 2, 3]
            for kind in KINDS:
                records = getattr(merged, kind)
                assert sorted((each.type_id, each.worker_id) for each in records) == [(kind, n) for n in range(4)]


def test_a_value_that_no_worker_changed_comes_back_exactly():
    values = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    merged = reduce(Result.merge, [Result(rows=rows, parameters=values) for rows in (3, 10_007, 64, 1)])
    np.testing.assert_array_equal(merged.parameters, values)


def test_an_empty_result_has_no_parameters_and_takes_stats():
    result, stats = Result().merge(Result()), st.SparkTrainingStats()
    result.set_stats(stats)
    assert (result.rows, result.parameters, result.updater_state, result.score) == (0, None, None, 0)
    assert result.training_stats is stats


def committed(results, **options):
    averaging, _ = planned(st.LinearRegression(), 10, **options)
    start = State(parameters=np.float32([1]), buffers=np.float32([1]), counters=np.array([5]))
    return averaging.commit(start, reduce(Result.merge, results), averaging.schedule.rounds(1)[0])


def one_value(rows, value, **fields):
    return Result(
        rows=rows, parameters=np.float32([value]), buffers=np.float32([value]), counters=np.array([9]), **fields
    )


def test_the_outer_optimizer_touches_trained_parameters_only():
    state = committed([one_value(3, 2), one_value(1, 6)], outer_optimizer=st.SGD(learning_rate=2.0))
    assert (state.parameters.tolist(), state.buffers.tolist(), state.counters.tolist()) == ([5], [3], [9])
    assert state.counters.dtype == np.int64


def test_rprops_step_sizes_take_the_geometric_mean():
    rprop = st.Rprop()
    states = [rprop.to_mergeable(np.float32([[size], [gradient]])) for size, gradient in ((1e-4, 1), (1e-2, 3))]
    state = committed([one_value(5, 0, updater_state=each) for each in states], optimizer=rprop)
    np.testing.assert_allclose(state.updater_state, [[1e-3], [2]], rtol=1e-5)


def test_a_round_that_is_not_finite_is_not_committed():
    with pytest.raises(st.TrainingError, match=r"diverged in round 1.*learning_rate"):
        committed([one_value(1, np.inf), one_value(1, 0)])
