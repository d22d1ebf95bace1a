"""docker-compose.yml's own commands, as standalone processes on the loopback address."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from pyspark.find_spark_home import _find_spark_home
from support import ROOT, end_process, wait_until

import sparktrain as st

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def services():
    """As the real Compose reads them."""
    if not (shutil.which("docker-compose") or os.environ.get("CI")):
        pytest.skip("docker-compose is not on the PATH.")
    done = subprocess.run(["docker-compose", "config", "--format", "json"], cwd=ROOT, capture_output=True, check=True)
    return json.loads(done.stdout)["services"]


def test_compose_has_health_checks_a_checkpoint_volume_and_only_local_ports(services):
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", [])} == {"127.0.0.1"}
    assert {name for name, each in services.items() if "healthcheck" in each} == {"master", "worker-1", "worker-2"}
    assert {"volume"} == {each["type"] for each in services["train"]["volumes"] if each["target"] == "/checkpoints"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_the_job_survives_a_killed_worker_and_resumes_after_a_killed_driver(services, tmp_path):
    own = {"SPARK_HOME": _find_spark_home(), "PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    environment = {**os.environ, **own, "SPARK_LOCAL_DIRS": str(tmp_path)}
    package = shutil.make_archive(tmp_path / "sparktrain", "zip", ROOT, "sparktrain")
    master_port = free_port()

    def on_this_machine(words, name, web_port=""):
        places = {
            "/opt/sparktrain": ROOT,
            "/opt/spark/": f"{_find_spark_home()}/",
            "/data/": f"{ROOT}/examples/",
            "/checkpoints/": f"{tmp_path}/{name}/checkpoints/",
            "/models/": f"{tmp_path}/{name}/",
            "/tmp/work": tmp_path / name,
            "spark://master:7077": f"spark://127.0.0.1:{master_port}",
        }
        whole = {
            "master": "127.0.0.1",
            "7077": master_port,
            "8080": web_port,
            "8081": web_port,
            "python3": sys.executable,
        }
        for word in words:
            old = next((each for each in places if each in word), None)
            yield word.replace(old, str(places[old])) if old else whole.get(word, word)

    with ExitStack() as cleanup:

        def start(name, command):
            log = cleanup.enter_context(open(tmp_path / f"{name}.log", "a"))
            process = subprocess.Popen(list(command), env=environment, cwd=tmp_path, stdout=log, stderr=log)
            cleanup.callback(end_process, process)
            return process

        def serve(name):
            port, service = free_port(), services[name]
            process = start(name, on_this_machine(service["command"], name, port))
            check = [*on_this_machine(service["healthcheck"]["test"][1:], name, port), "127.0.0.1"]
            wait_until(lambda: subprocess.run(check, capture_output=True).returncode == 0, every=1)
            return process

        def submit(name):
            submit, *rest = on_this_machine(services["train"]["command"], name)
            return start(name, [submit, "--py-files", package, *rest, "--model", "mlp"])  # It takes the fewest rounds.

        def log(name):
            return (tmp_path / f"{name}.log").read_text()

        def wait_for_epoch(job, epoch):
            wait_until(lambda: job.poll() is not None or f"epoch {epoch}/" in log("disturbed"), 300)
            assert job.poll() is None, log("disturbed")

        _, worker, _ = map(serve, ["master", "worker-1", "worker-2"])
        assert submit("calm").wait(400) == 0, log("calm")
        job = submit("disturbed")
        wait_for_epoch(job, 2)
        end_process(worker)
        wait_for_epoch(job, 8)
        end_process(job)
        assert "Lost executor" in log("disturbed")
        assert not (tmp_path / "disturbed/model").exists()
        assert submit("disturbed").wait(400) == 0, log("disturbed")

    assert log("disturbed").count("epoch 1/") == 1
    calm, disturbed = (st.load(tmp_path / name / "model") for name in ("calm", "disturbed"))
    np.testing.assert_allclose(disturbed.flat_parameters, calm.flat_parameters, atol=1e-5)
    assert len(disturbed.history) == 15
