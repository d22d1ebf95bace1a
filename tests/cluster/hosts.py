"""A standalone cluster whose driver and executors each have a network namespace, an address and a link of their own."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager

import pytest
from pyspark.find_spark_home import _find_spark_home
from support import ROOT, end_process, run_python

DRIVER, *EXECUTORS = ADDRESSES = [f"10.77.0.{number}" for number in range(1, 10)]
URL = f"spark://{DRIVER}:7077"


def ip(*words, program="ip"):
    return subprocess.run([program, *" ".join(words).split()], check=True, capture_output=True).stdout


def traffic():
    """From the driver's script: the bytes that each host has so far sent and received, the driver first."""
    links = json.loads(ip("-n", os.environ["SWITCH"], "-stats -json link show type veth"))
    return [(each["stats64"]["rx"]["bytes"], each["stats64"]["tx"]["bytes"]) for each in links]


def limit(switch, names, rate):
    """Each link in both directions. Gives whether the kernel has the token bucket for that."""
    bucket = f"root tbf rate {rate} burst 512kb latency 50ms"
    try:
        for number, name in enumerate(names):
            ip("-n", name, "qdisc add dev eth0", bucket, program="tc")
            ip("-n", switch, f"qdisc add dev wire{number}", bucket, program="tc")
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


@contextmanager
def hosts(folder, executors=2, rate=None, memory="1g"):
    """Gives a function that runs a script as the driver. No namespace has a way out to the machine's own network.

    ``rate`` is such as "1gbit". The script's environment has LINKS_ARE_LIMITED if the kernel allowed it.
    """
    switch, *names = (f"sparktrain-{uuid.uuid4().hex[:8]}" for _ in range(executors + 2))
    with ExitStack() as cleanup:
        for name in (switch, *names):
            try:
                ip("netns add", name)
            except (OSError, subprocess.CalledProcessError):
                if os.environ.get("CI"):
                    raise
                pytest.skip("Making network namespaces needs root and iproute2.")
            cleanup.callback(ip, "netns delete", name)
            ip("-n", name, "link set lo up")
        ip("-n", switch, "link add bridge0 up type bridge")
        for number, (name, address) in enumerate(zip(names, ADDRESSES, strict=False)):
            ip("-n", switch, f"link add wire{number} type veth peer name eth0 netns", name)
            ip("-n", switch, f"link set wire{number} master bridge0 up")
            ip("-n", name, f"address add {address}/24 dev eth0")
            ip("-n", name, "link set eth0 up")
        links = {"SWITCH": switch, "LINKS_ARE_LIMITED": "yes" if rate and limit(switch, names, rate) else ""}

        def environment(address):
            own = {
                "SPARK_LOCAL_IP": address,
                "SPARK_LOCAL_HOSTNAME": address,
                "SPARK_LOCAL_DIRS": str(folder / address),
                "GLOO_SOCKET_IFNAME": "eth0",
            }
            paths = {"SPARK_HOME": _find_spark_home(), "PYTHONPATH": f"{ROOT}:{ROOT}/tests:{ROOT}/tests/cluster"}
            return {**os.environ, **own, **paths, **links, "PYSPARK_PYTHON": sys.executable}

        def start(name, address, role, *arguments):
            command = [f"{_find_spark_home()}/bin/spark-class", f"org.apache.spark.deploy.{role}", "--host", address]
            log = cleanup.enter_context(open(folder / f"{address}.log", "w"))
            command = ["ip", "netns", "exec", name, *command, *arguments]
            cleanup.callback(end_process, subprocess.Popen(command, env=environment(address), stdout=log, stderr=log))

        start(names[0], DRIVER, "master.Master")
        for name, address in zip(names[1:], EXECUTORS, strict=False):
            start(name, address, "worker.Worker", "-c", "1", "-m", memory, "-d", str(folder / f"work-{address}"), URL)

        def run(script, *words):
            """A script's text is run, and its output kept. A script's path is run with its output shown."""
            command = ["netns", "exec", names[0], sys.executable]
            if not isinstance(script, str):
                return subprocess.run(["ip", *command, script, *words], env=environment(DRIVER), cwd=folder)
            (folder / "driver.py").write_text(script)
            return run_python(*command, folder / "driver.py", python="ip", env=environment(DRIVER), cwd=folder)

        yield run
