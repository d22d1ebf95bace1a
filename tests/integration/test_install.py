import os
import shutil
import subprocess

import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.install

TRAIN = """
import importlib.util
import sparktrain as st
from pyspark.sql import SparkSession

assert "site-packages" in st.__file__
assert importlib.util.find_spec("torch") is None
spark = SparkSession.builder.master("local[2]").getOrCreate()
frame = spark.range(200).selectExpr("id / 200 AS x", "id >= 100 AS label")
print(st.ParameterAveragingTrainingMaster().fit(st.LogisticRegression(), frame, epochs=3).predict([0.1, 0.9]))
"""


def test_a_wheel_trains_and_a_git_url_installs_the_same_files(tmp_path):
    source = tmp_path / "source"  # A copy, so that the test covers uncommitted work and leaves no build folder here.
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy the source"]):
        subprocess.run(["git", *command], cwd=source, check=True)
    run_python("-m", "build", "--wheel", "--outdir", tmp_path, source)
    run_python("-m", "venv", tmp_path / "venv")

    own = {name: value for name, value in os.environ.items() if name not in ("SPARK_HOME", "PYSPARK_PYTHON")}
    outside = {"python": tmp_path / "venv/bin/python", "cwd": tmp_path, "env": own}
    installed = []
    for requirement in (f"sparktrain[spark] @ git+file://localhost{source}", f"{next(tmp_path.glob('*.whl'))}[spark]"):
        run_python("-m", "pip", "uninstall", "-qy", "sparktrain", **outside)
        run_python("-m", "pip", "install", "-q", "--no-compile", requirement, **outside)
        installed.append(sorted(tmp_path.glob("venv/lib/*/site-packages/sparktrain/**/*")))
    assert installed[0] == installed[1]
    assert run_python("-c", TRAIN, **outside).stdout.strip() == "[False  True]"
