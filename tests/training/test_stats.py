import pytest

from sparktrain.training.observers.stats import MOST_EVENTS, Event, SparkTrainingStats


def test_a_long_fit_keeps_its_totals_in_few_events():
    stats = SparkTrainingStats([Event("ingest", 0, None, 0.0, 5.0, 0, "driver", 1, 1)])
    for round in range(1, 4001):
        stats.extend(Event("gradient", round, worker, round, worker, 2, "node", 1, 1) for worker in range(32))
        assert len(stats.events) <= MOST_EVENTS
    assert stats.seconds("gradient", worker=3) == pytest.approx(3 * 4000)
    assert (stats.seconds("ingest"), sum(event.rows for event in stats.events)) == (5, 2 * 32 * 4000)
    assert len({event.round for event in stats.events}) > 500
