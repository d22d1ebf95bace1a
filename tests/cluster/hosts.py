"""A standalone cluster whose driver and two executors each have a network namespace and an address of their own."""

import os
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager

import pytest
from pyspark.find_spark_home import _find_spark_home
from support import ROOT, end_process, run_python

DRIVER, *EXECUTORS = ADDRESSES = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]
URL = f"spark://{DRIVER}:7077"


def ip(*words):
    subprocess.run(["ip", *" ".join(words).split()], check=True, capture_output=True)


@contextmanager
def hosts(folder):
    """Gives a function that runs a script as the driver. No namespace has a way out to the machine's own network."""
    names = [f"sparktrain-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with ExitStack() as cleanup:
        for name in names:
            try:
                ip("netns add", name)
            except (OSError, subprocess.CalledProcessError):
                if os.environ.get("CI"):
                    raise
                pytest.skip("Making network namespaces needs root and iproute2.")
            cleanup.callback(ip, "netns delete", name)
            ip("-n", name, "link set lo up")
        ip("-n", names[0], "link add eth0 type bridge")
        for number, name in enumerate(names[1:], start=1):
            ip("-n", names[0], f"link add wire{number} type veth peer name eth0 netns", name)
            ip("-n", names[0], f"link set wire{number} master eth0 up")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, f"address add {address}/24 dev eth0")
            ip("-n", name, "link set eth0 up")

        def environment(address):
            own = {
                "SPARK_LOCAL_IP": address,
                "SPARK_LOCAL_HOSTNAME": address,
                "SPARK_LOCAL_DIRS": str(folder / address),
            }
            paths = {"SPARK_HOME": _find_spark_home(), "PYTHONPATH": f"{ROOT}:{ROOT}/tests:{ROOT}/tests/cluster"}
            return {**os.environ, **own, **paths, "PYSPARK_PYTHON": sys.executable}

        def start(name, address, role, *arguments):
            command = [f"{_find_spark_home()}/bin/spark-class", f"org.apache.spark.deploy.{role}", "--host", address]
            log = cleanup.enter_context(open(folder / f"{address}.log", "w"))
            command = ["ip", "netns", "exec", name, *command, *arguments]
            cleanup.callback(end_process, subprocess.Popen(command, env=environment(address), stdout=log, stderr=log))

        start(names[0], DRIVER, "master.Master")
        for name, address in zip(names[1:], EXECUTORS, strict=True):
            start(name, address, "worker.Worker", "-c", "1", "-m", "1g", "-d", str(folder / f"work-{address}"), URL)

        def run(script):
            (folder / "driver.py").write_text(script)
            arguments = "netns", "exec", names[0], sys.executable, folder / "driver.py"
            return run_python(*arguments, python="ip", env=environment(DRIVER), cwd=folder)

        yield run
