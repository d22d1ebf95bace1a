"""Executors on different addresses. Spark speculates only on another host."""

import pytest
from hosts import hosts

pytestmark = pytest.mark.cluster

SCRIPT = """
import os, time
from pathlib import Path
import numpy as np, psutil, pytest
import sparktrain as st
from hosts import EXECUTORS, URL, traffic
from support import blobs, frame_of, master, start_spark, wait_for_executors

speculation = {"": "true", ".quantile": "0.5", ".minTaskRuntime": "8s", ".efficiency.enabled": "false"}
spark = start_spark(URL, **{f"spark.speculation{name}": value for name, value in speculation.items()})
wait_for_executors(spark)
frame = frame_of(spark, *blobs(400, classes=3))
straggled, overtook = Path("straggled").absolute(), Path("overtook").absolute()

def fit(**options):
    trainer = master(batch_size=10, averaging_frequency=5, **options)
    return trainer.fit(st.MLPClassifier(hidden_layer_sizes=[8]), frame, validation=0.1, epochs=2)

class Straggle(st.TrainingListener):
    def on_round_end(self, worker):
        if (worker.round, worker.worker) == (3, 1):
            if straggled.exists():
                overtook.write_text(os.environ["SPARK_LOCAL_DIRS"])
            else:
                straggled.write_text(os.environ["SPARK_LOCAL_DIRS"])
                time.sleep(300)

class Where(st.TrainingListener):
    def on_start(self, worker):
        (own,) = (each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN")
        worker.router.put_update(worker.record("where", [own.ip.removeprefix("::ffff:"), own.port]))

clean = fit()
for options in ({}, {"bind_address": "10.77.0.0/24", "port_range": (7100, 7100)}):
    fitted = fit(exchange="allreduce", listeners=[Where()], **options)
    np.testing.assert_allclose(fitted.flat_parameters, clean.flat_parameters, atol=1e-6)
    assert sorted(each.data[0] for each in fitted.records.updates) == EXECUTORS[:2]
assert [each.data[1] for each in fitted.records.updates] == [7100, 7100]
with pytest.raises(st.TrainingError, match=r"could not be reached.*check bind_address, port_range and the firewall"):
    fit(exchange="allreduce", bind_address="127.0.0.1", max_restarts=0)

def sent(dtype):
    counts = []

    class Count(st.Callback):
        def on_round_end(self, context):
            counts.append(np.sum(traffic()))

    options = {"batch_size": 5, "optimizer": st.Adam(beta1=0.5), "callbacks": [Count()], "transfer_dtype": dtype}
    wide = frame_of(spark, *blobs(400, width=400))
    master(averaging_frequency=20, **options).fit(st.MLPClassifier(hidden_layer_sizes=[2000]), wide, epochs=1)
    return counts[1] - counts[0]

assert sent("int8") < sent("float32") / 4

disturbed = fit(listeners=[Straggle()])
assert straggled.read_text() != overtook.read_text()
np.testing.assert_array_equal(disturbed.flat_parameters, clean.flat_parameters)
assert disturbed.history == clean.history
"""


def test_allreduce_across_hosts_and_a_speculative_task_give_the_same_model_and_int8_sends_a_quarter(tmp_path):
    with hosts(tmp_path, rate="1gbit") as run:
        run(SCRIPT)
