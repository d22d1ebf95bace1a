"""Long sessions level off. ``make bench-long`` measures time and the processes' memory too."""

import gc
import tracemalloc
from contextlib import nullcontext

import pytest
from support import blobs, frame_of, leftovers, master, start_spark

import sparktrain as st

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def session():
    spark = start_spark("local[2]", **{"spark.python.unix.domain.socket.enabled": "true"})
    yield spark
    spark.stop()


def test_a_long_fit_and_many_short_ones_leave_nothing(session):
    frame, held = frame_of(session, *blobs(1000, width=100)).cache(), {}
    frame.count()
    before = leftovers(session)

    class Sample(st.Callback):
        def on_round_end(self, context):
            if context.round in (50, 200):
                gc.collect()
                held[context.round] = len(leftovers(session)), tracemalloc.get_traced_memory()[0]

    class Broken(st.TrainingHook):
        def post_update(self, minibatch, model):
            raise RuntimeError("injected fault")

    tracemalloc.start()
    try:
        long = master(batch_size=5, averaging_frequency=1, callbacks=[Sample()], collect_training_stats=False)
        state_bytes = 3 * long.fit(st.MLPClassifier(), frame, epochs=2).flat_parameters.nbytes
    finally:
        tracemalloc.stop()
    assert held[200][0] <= held[50][0]
    assert held[200][1] - held[50][1] < 20 * state_bytes  # Keeping anything of each round would take 150 times.
    assert leftovers(session) <= before

    for number in range(6):
        short = master(hooks=[Broken()] if number == 2 else [], averaging_frequency=1000)
        with pytest.raises(st.TrainingError, match="injected fault") if number == 2 else nullcontext():
            short.fit(st.LinearSVC(), frame, epochs=1)
        assert leftovers(session) <= before
    assert frame.storageLevel.useMemory
