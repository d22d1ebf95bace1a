"""Large models, wide tables, full heaps and full disks. A fit trains, or says why not."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.cluster
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
ONE_EXECUTOR = "local-cluster[1,1,2048]"
PREAMBLE = """
import sys
import numpy as np
import sparktrain as st
from support import blobs, frame_of, leftovers, master, start_spark, wait_until
"""


def output(script, *arguments):
    return run_python("-c", PREAMBLE + script, *arguments, env=ENVIRONMENT).stdout


# Where Spark encrypts, results cross the JVM in local mode too, as they do on a cluster.
LARGE = """
spark = start_spark("local[2]", **{"spark.driver.memory": sys.argv[1], "spark.io.encryption.enabled": "true"})
frame, before = frame_of(spark, *blobs(64)), leftovers(spark)
model = st.MLPClassifier(hidden_layer_sizes=[int(sys.argv[2])] * 2)
fitted = master(batch_size=32, optimizer=st.Adam(), transfer_dtype=sys.argv[3]).fit(model, frame, epochs=2)
assert [each["examples"] for each in fitted.history] == [64, 64]
wait_until(lambda: leftovers(spark) <= before, 20)
print(fitted.state.size // 10**6, fitted.config["transfer_dtype"])
"""


def test_a_model_whose_results_would_fill_the_heap_trains():
    """Each worker's result takes 100 MB, of which Spark would make several copies."""
    assert output(LARGE, "480m", 2900, "float32") == "8 float32\n"


def test_30_million_parameters_train_on_the_tree_in_int8_with_a_driver_of_2_gb():
    assert output(LARGE, "2g", 5500, "int8") == "30 int8\n"


WIDE = """
import pyarrow as pa, pyarrow.parquet as pq

values = np.random.default_rng(0).normal(size=(2000, 40))
columns = {f"x.{index}": each for index, each in enumerate(values)}
pq.write_table(pa.table({**columns, "label": values[0] > 0}), sys.argv[1])
frame = start_spark("local[2]").read.parquet(sys.argv[1]).repartition(2)
print(master().fit(st.LogisticRegression(), frame, epochs=1).history[0]["examples"])
"""


def test_2000_columns_from_a_shuffle_train(tmp_path):
    assert output(WIDE, tmp_path / "wide.parquet") == "40\n"


HOARD = """
class Hoard(st.TrainingListener):
    def on_round_end(self, worker):
        worker.router.put_update(worker.record("hoard", np.zeros(2**28, np.uint8)))

memory = {"spark.driver.memory": sys.argv[2], "spark.executor.memory": sys.argv[3]}
others = {"spark.task.maxFailures": "1", "spark.io.encryption.enabled": str(sys.argv[1] == "local[1]")}
spark = start_spark(sys.argv[1], **memory, **others)
try:
    master(num_workers=1, listeners=[Hoard()]).fit(st.LinearSVC(), frame_of(spark, *blobs(8)), epochs=1)
    print("Trained")
except st.TrainingError as error:
    print(error)
"""


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("url", "driver", "executor", "words"),
    [
        ("local[1]", "480m", "2g", "^The driver's JVM .* larger spark.driver.memory"),  # It ends.
        (ONE_EXECUTOR, "480m", "2g", "^The driver's JVM .* larger spark.driver.memory"),  # Spark would wait.
        (ONE_EXECUTOR, "2g", "480m", "^An executor's JVM .* larger spark.executor.memory"),
        (ONE_EXECUTOR, "2g", "2g", "^Trained"),
    ],
)
def test_a_full_heap_ends_the_fit_and_the_advice_works(url, driver, executor, words):
    assert re.search(words, output(HOARD, url, driver, executor))


FULL = """
import shutil, subprocess, tempfile
from pathlib import Path
import pytest
from pyspark.sql import functions as F

disk = Path(sys.argv[1])
spark = start_spark("local[2]", **{"spark.local.dir": str(disk)})

def fit(model, frame):
    return master(batch_size=1000).fit(model, frame, epochs=1)

def table(rows, value):
    return spark.range(rows, numPartitions=2).select(value.alias("x"), (F.col("id") % 2).alias("label"))

def files():
    found = {each for each in disk.rglob("*") if each.is_file() and each.suffix != ".zip"}
    return found - set(disk.rglob("temp_shuffle_*"))  # Spark may lose track of a write that failed.

noise = F.array(*(F.rand(seed).cast("float") for seed in range(50)))
bits = {f"bit_{each}": F.col("x") == each % 3 for each in range(60)}  # Each becomes four bytes in a shard.
pairs = table(2000, F.col("id")).selectExpr("x user", "x % 9 item", "label")  # Their broadcast just fits.
cases = {
    "Python's spool": (st.LinearSVC(), table(120_000, noise)),
    "the JVM's shuffle": (st.LinearSVC(), table(200_000, noise).repartition(2)),
    "Python's shards": (st.LinearSVC(), table(120_000, F.col("id") % 3).withColumns(bits)),
    "row tables": (st.MatrixFactorization(rank=900), pairs),
    "the driver's broadcast": (st.MLPClassifier(hidden_layer_sizes=[2400] * 2), table(8, F.col("id"))),
}
fit(st.LinearSVC(), table(8, F.col("id")))  # It ships the package, which leaves the cases 8 MB whatever its size.
subprocess.run(["mount", "-o", f"remount,size={shutil.disk_usage(disk).used + 8 * 2**20}", disk], check=True)
for case in cases.values():
    with pytest.raises(st.TrainingError, match=r"^The disk under spark.local.dir is full.*Free some space") as caught:
        fit(*case)
    assert "blockmgr" in str(caught.value) or case is not cases["row tables"], caught.value
    wait_until(lambda: not files(), 20)
    for lost in disk.rglob("temp_shuffle_*"):  # They would take the room that the next case counts on.
        lost.unlink()

tempfile.tempdir, rows = str(disk), np.zeros((120_000, 50), np.float32)
with pytest.raises(st.TrainingError, match=r"^The disk under TMPDIR is full.*Free some space"):
    st.ParallelWrapper(progress=False).fit(st.LinearSVC(), (rows, np.arange(len(rows)) % 2))
assert not files()

subprocess.run(["mount", "-o", "remount,size=500m", disk], check=True)
fit(*cases["Python's shards"])
"""


def test_a_full_scratch_disk_is_named_and_left_empty(tmp_path):
    """The disk is a small one in memory, which only this test's processes see."""
    on_small_disk = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size=64m tmpfs {tmp_path} && exec "$@"', "-"]
    if subprocess.run([*on_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("Mounting a disk needs root.")
    command = [*on_small_disk[1:], sys.executable, "-c", PREAMBLE + FULL, tmp_path]
    run_python(*command, python="unshare", env=ENVIRONMENT)
