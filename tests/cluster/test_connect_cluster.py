"""Spark Connect with executors of their own, of which only one is up at first."""

import os
import time

import numpy as np
import pandas as pd
import pytest
from connect_server import connect_session
from support import blobs, master, wait_until, wrapper

import sparktrain as st

pytestmark = pytest.mark.cluster
SETTINGS = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.initialExecutors": "1",
    "spark.dynamicAllocation.maxExecutors": "2",
    "spark.dynamicAllocation.schedulerBacklogTimeout": "8s",
    "spark.executor.cores": "1",
}


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    with connect_session(tmp_path_factory.mktemp("connect"), "local-cluster[2,1,1024]", **SETTINGS) as session:
        yield session


def test_a_new_executor_gets_a_shard_and_a_model_that_travels_as_a_file(remote, monkeypatch):
    class Where(st.TrainingListener):
        def on_round_end(self, worker):
            worker.router.put_update(worker.record("where", (worker.round, os.environ["SPARK_LOCAL_DIRS"])))

    def executors():
        def folder(batches):
            time.sleep(5)
            yield from (each.assign(id=os.environ["SPARK_LOCAL_DIRS"]) for each in batches)

        return set(remote.range(4, numPartitions=4).mapInPandas(folder, "id string").collect())

    class Grow(st.Callback):
        def on_round_end(self, context):
            if context.round == 1:
                wait_until(lambda: len(executors()) == 2)

    monkeypatch.setattr("sparktrain.spark.session.connect_heap._MOST_BYTES", 0)
    (x, y), model = blobs(2000), st.MLPClassifier(hidden_layer_sizes=[600, 600])
    rows, options = pd.DataFrame(x, columns=list("abcd")).assign(label=y), {"batch_size": 500, "averaging_frequency": 1}
    trainer = master(num_workers="auto", listeners=[Where()], callbacks=[Grow()], **options)
    fitted = trainer.fit(model, remote.createDataFrame(rows).coalesce(1), epochs=2)
    used = [{each.data[1] for each in fitted.records.updates if each.data[0] == round} for round in (1, 4)]
    assert (len(used[0]), len(used[1])) == (1, 2)
    np.testing.assert_allclose(
        fitted.flat_parameters, wrapper(**options).fit(model, rows, epochs=2).flat_parameters, atol=1e-4
    )
