"""What needs Spark applications of its own."""

import os
import sys

import numpy as np
import pytest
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


def test_scenario_8_applications_with_different_cores_agree(tmp_path):
    run_python("-c", SEEDED, "local[2]", 10_000, tmp_path / "two.npy", env=ENVIRONMENT)
    run_python("-c", SEEDED, "local[4]", 70, tmp_path / "four.npy", env=ENVIRONMENT)
    two, four = np.load(tmp_path / "two.npy"), np.load(tmp_path / "four.npy")
    np.testing.assert_allclose(two, four, atol=1e-6)
    assert np.abs(two[0] - two[1]).max() > 0.01


BARE = """
import sparktrain as st
from support import master, start_spark

try:
    master().fit(st.LinearSVC(), start_spark("local[1]").range(9).selectExpr("id", "id % 2 AS label"))
except st.TrainingError as error:
    print(error)
"""


def test_scenario_11_a_library_that_the_executors_lack_is_named(tmp_path):
    run_python("-m", "venv", "--without-pip", tmp_path / "bare")
    python = str(tmp_path / "bare/bin/python")
    environment = {**ENVIRONMENT, "PYSPARK_PYTHON": python, "PYSPARK_DRIVER_PYTHON": sys.executable}
    message = run_python("-c", BARE, env=environment).stdout
    assert all(words in message for words in ("module 'numpy'", python, "PYSPARK_PYTHON"))
