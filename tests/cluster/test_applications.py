"""What needs Spark applications of its own."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from quick_start import INSTALLED_SPARK
from support import ROOT, run_python

pytestmark = pytest.mark.cluster
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}

SEEDED = """
import sys
import numpy as np
import sparktrain as st
from support import blobs, frame_of, master, start_spark

url, arrow_rows, out = sys.argv[1:]
spark = start_spark(url, **{"spark.sql.execution.arrow.maxRecordsPerBatch": arrow_rows})
frame = frame_of(spark, *blobs(600), sizes=[300, 200, 100])
masters = [master(num_workers=4, averaging_frequency=10, seed=seed) for seed in (1, 2)]
np.save(out, [each.fit(st.MLPClassifier(), frame, epochs=2).flat_parameters for each in masters])
"""


def test_applications_with_different_cores_agree(tmp_path):
    run_python("-c", SEEDED, "local[2]", 10_000, tmp_path / "two.npy", env=ENVIRONMENT)
    run_python("-c", SEEDED, "local[4]", 70, tmp_path / "four.npy", env=ENVIRONMENT)
    two, four = np.load(tmp_path / "two.npy"), np.load(tmp_path / "four.npy")
    np.testing.assert_allclose(two, four, atol=1e-6)
    assert np.abs(two[0] - two[1]).max() > 0.01


UNFIT = """
import os, sys
import sparktrain as st
from support import master, start_spark

for python in sys.argv[1:]:
    os.environ["PYSPARK_PYTHON"] = python
    with start_spark("local[1]") as spark:
        try:
            master().fit(st.LinearSVC(), spark.range(9).selectExpr("id", "id % 2 AS label"))
        except st.TrainingError as error:
            print(error)
"""


def test_a_library_that_the_executors_lack_or_have_too_old_is_named(tmp_path):
    run_python("-m", "venv", "--without-pip", tmp_path / "bare")
    bare, old = str(tmp_path / "bare/bin/python"), tmp_path / "python"
    (tmp_path / "pyarrow.py").write_text("__version__ = '16.1.0'")
    old.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}:$PYTHONPATH" exec {sys.executable} "$@"\n')
    old.chmod(0o755)
    environment = {**ENVIRONMENT, "SPARK_HOME": str(INSTALLED_SPARK)}  # The bare Python needs Spark's own pyspark.zip.
    lacking, too_old = run_python("-c", UNFIT, bare, old, env=environment).stdout.splitlines()
    assert all(words in lacking for words in ("module 'numpy'", bare, "PYSPARK_PYTHON"))
    assert "it has pyarrow 16.1.0, which is too old. Install 'pyarrow>=17'" in too_old


MAIN_SCRIPT = """
import threading
import torch
import sparktrain as st
from sparktrain.torch import TorchModel
from support import blobs, frame_of, master, start_spark

spark = start_spark("local-cluster[2,1,1024]")

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.layer(x)

def loss(outputs, labels):
    return torch.nn.functional.cross_entropy(outputs, labels)

class Hook(st.TrainingHook):
    def post_update(self, minibatch, model):
        model.named_parameters["layer.bias"][:] = 0.25

class OnDriver(st.TrainingListener):
    rounds = 0

    def on_result(self, result):
        self.rounds, self.session = self.rounds + 1, spark

frame, hook, listener = frame_of(spark, *blobs(200)), Hook(), OnDriver()
trainer = master(hooks=[hook], listeners=[listener], optimizer=st.Adam(learning_rate=0.1), averaging_frequency=99)
fitted = trainer.fit(TorchModel(Net(), loss=loss), frame, epochs=3)
assert type(fitted.to_torch()) is Net and fitted.to_torch().layer.bias.tolist() == [0.25, 0.25]
assert fitted.transform(frame).where("prediction = label").count() > 160

hook.lock = threading.Lock()
try:
    trainer.fit(TorchModel(Net(), loss=loss), frame)
except TypeError as error:
    print(listener.rounds, error)
"""


def test_code_from_the_main_script_travels_and_a_lock_is_named(tmp_path):
    (tmp_path / "job.py").write_text(MAIN_SCRIPT)
    assert run_python(tmp_path / "job.py", env=ENVIRONMENT).stdout.startswith(
        "3 The hook Hook (number 1) cannot be pickled"
    )


GPU_TASK = """
import os
import sys
import torch
import sparktrain as st
from sparktrain.spark.tasks import task_gpu
from sparktrain.torch import TorchModel
from support import blobs, frame_of, master, start_spark

settings = {f"spark.{role}.resource.gpu.amount": "1" for role in ("worker", "executor", "task")}
spark = start_spark("local-cluster[1,1,1024]", **settings, **{"spark.worker.resource.gpu.discoveryScript": sys.argv[1]})
frame = frame_of(spark, *blobs(20))
master().fit(TorchModel(torch.nn.Linear(4, 2), device="cpu"), frame, epochs=1)
print(spark.sparkContext.range(1, numSlices=1).map(lambda _: task_gpu()).collect())
try:
    master().fit(TorchModel(torch.nn.Linear(4, 2)), frame, epochs=1)
except st.TrainingError as error:
    print(error)
"""


def test_a_worker_asks_for_the_gpu_that_spark_gave_its_task(tmp_path):
    """Spark is told of a GPU that torch cannot see, so this runs without one."""
    script = tmp_path / "discover"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["97"]}'\n""")
    script.chmod(0o755)
    output = run_python("-c", GPU_TASK, script, env={**ENVIRONMENT, "CUDA_VISIBLE_DEVICES": "96,97"}).stdout
    assert output.startswith("[1]")
    assert "Spark gave this task a GPU, but torch sees none" in output


RESUMED = """
import os, signal, sys
import numpy as np
import sparktrain as st
from support import blobs, frame_of, master, start_spark

folder, is_killed = sys.argv[1], sys.argv[2] == "kill"
frame = frame_of(start_spark("local[2]" if is_killed else "local-cluster[2,1,1024]"), *blobs(400))

class Kill(st.Callback):
    def on_fit_start(self, context):
        print("from round", context.round, flush=True)

    def on_round_end(self, context):
        if is_killed and context.round == 4:
            os.kill(os.getpid(), signal.SIGKILL)

def fit(**arguments):
    trainer = master(batch_size=20, averaging_frequency=4, checkpoint_every=2, callbacks=[Kill(), st.EarlyStopping()])
    return trainer.fit(st.MLPClassifier(), frame, validation=0.1, epochs=2, **arguments)

resumed, undisturbed = fit(checkpoint_dir=folder, resume=True), fit()
np.testing.assert_allclose(resumed.flat_parameters, undisturbed.flat_parameters, atol=1e-6)
assert resumed.history == undisturbed.history
"""


def test_a_driver_killed_with_sigkill_resumes_to_the_undisturbed_model(tmp_path):
    arguments = [sys.executable, "-c", RESUMED, tmp_path.as_uri()]
    assert subprocess.run([*arguments, "kill"], env=ENVIRONMENT, timeout=300).returncode == -signal.SIGKILL
    assert run_python(*arguments[1:], "go on", env=ENVIRONMENT).stdout == "from round 2\nfrom round 0\n"


LARGE = """
import sparktrain as st
from support import blobs, frame_of, master, start_spark

encrypted = {"spark.io.encryption.enabled": "true"}  # So the results cross the JVM, as they do on a cluster.
spark = start_spark("local[2]", **encrypted, **{"spark.driver.maxResultSize": "256m"})
frame = frame_of(spark, *blobs(64))
model = st.MLPClassifier(hidden_layer_sizes=[1580] * 2)
fitted = master(num_workers=32, optimizer=st.Adam()).fit(model, frame, epochs=1)
print(len(fitted.flat_parameters) // 10**5, fitted.history[0]["examples"])

class NoRound(st.TrainingHook):
    def pre_update(self, minibatch, model):
        raise AssertionError

try:
    master(hooks=[NoRound()]).fit(st.MLPClassifier(hidden_layer_sizes=[3500] * 2), frame)
except st.TrainingError as error:
    print(error)
"""


def test_results_stay_within_the_drivers_limit_or_are_refused():
    """One result for each worker would take 960 MB, and Spark would end the job."""
    done, refusal = run_python("-c", LARGE, env=ENVIRONMENT).stdout.splitlines()
    assert done == "25 64"
    assert re.search(r"takes 28\d\.\d MB, but spark.driver.maxResultSize is 256.0 MB.*maxResultSize=5\d\dm", refusal)
