"""A real Spark Connect server on the loopback address, for the tests and the benchmark."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

from pyspark.find_spark_home import _find_spark_home
from pyspark.sql import SparkSession
from support import end_process

STARTED = r"Spark Connect server started at: \S*:(\d+)\s"


@contextmanager
def connect_server(folder, master, memory="1g", more=None):
    """Gives the server's URL. The server chooses its own port, and logs it."""
    settings = {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": 0,
        "spark.driver.memory": memory,
        "spark.local.dir": folder,
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": 2,
        **(more or {}),
    }
    command = [f"{_find_spark_home()}/bin/spark-submit", "--master", master]
    command += [word for name, value in settings.items() for word in ("--conf", f"{name}={value}")]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    own = {"SPARK_HOME": _find_spark_home(), "PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    with open(folder / "server.log", "w") as log:
        server = subprocess.Popen(command, env={**os.environ, **own}, cwd=folder, stdout=log, stderr=log)
    try:
        while not (started := re.search(STARTED, text := (folder / "server.log").read_text())):
            assert server.poll() is None, text
            time.sleep(0.2)
        yield f"sc://127.0.0.1:{started[1]}"
    finally:
        end_process(server)


@contextmanager
def connect_session(folder, master, **more):
    before = dict(os.environ)
    with connect_server(folder, master, more=more) as url:
        session = SparkSession.builder.remote(url).getOrCreate()
        try:
            yield session
        finally:
            session.stop()
            os.environ.clear()
            os.environ.update(before)
