"""The recipes pass sparktrain's settings to spark-submit, and must keep the cluster's own."""

import os
import re
import subprocess
import sys

import pytest
from pyspark.find_spark_home import _find_spark_home
from support import ROOT

pytestmark = pytest.mark.cluster
SHOW = """
from pyspark.java_gateway import launch_gateway

system = launch_gateway().jvm.System
print(*map(system.getProperty, ["spark.of.the.cluster", "spark.driver.maxResultSize"]))
"""


@pytest.mark.parametrize("recipe", ["docs/deploying.md", "docker-compose.yml"])
def test_a_recipe_adds_to_the_clusters_defaults(recipe, tmp_path):
    (tmp_path / "spark-defaults.conf").write_text("spark.of.the.cluster kept\nspark.driver.maxResultSize 5m\n")
    (tmp_path / "show.py").write_text(SHOW)
    text = (ROOT / recipe).read_text().replace("/opt/sparktrain/", "")
    flags = re.search(r"^ +(\S.*conf/spark-defaults\.conf.*?)(?: \\)?$", text, re.M)[1]
    own = {"SPARK_CONF_DIR": str(tmp_path), "SPARK_HOME": _find_spark_home(), "PYSPARK_PYTHON": sys.executable}
    command = f"$SPARK_HOME/bin/spark-submit {flags} {tmp_path}/show.py"
    done = subprocess.run(command, shell=True, cwd=ROOT, env={**os.environ, **own}, capture_output=True, text=True)
    assert done.stdout.split()[-2:] == ["kept", "2g"], done.stderr
