import json
import os
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from decimal import Decimal

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from pyspark.sql import functions as F
from support import Crash, blobs, brief_master, end_process, wait_until, wrapper
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sparktrain as st
import sparktrain.mlflow
from sparktrain.torch import TorchModel

pytestmark = pytest.mark.ecosystem
NULLS = {"ignoreNullFields": "false"}
X, Y = blobs(100)
TABLE = pd.DataFrame(
    {"size": X[:, 0].astype(float), "kind": np.array(["a", "b"])[Y], "label": np.array(["no", "yes"])[Y]}
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/runs.db")
        patch.chdir(folder)
        yield mlflow.MlflowClient()


def fit(*callbacks, **arguments):
    trainer = wrapper(averaging_frequency=2, callbacks=list(callbacks), checkpoint_every=2)
    return trainer.fit(st.LogisticRegression(), TABLE, validation=0.2, epochs=3, **arguments)


def logged(store, run, name):
    return [(each.step, each.value) for each in store.get_metric_history(run.info.run_id, name)]


def test_mlflow_gets_options_epochs_and_rounds_and_a_second_fit_gets_a_child_run(store):
    with mlflow.start_run() as run:
        fitted = fit(st.MLflowCallback())
        fit(st.MLflowCallback(run_name="second"))
        assert store.get_run(run.info.run_id).info.status == "RUNNING"
    assert store.get_run(run.info.run_id).data.params["averaging_frequency"] == "2"
    assert logged(store, run, "val_loss") == [(each["epoch"], each["val_loss"]) for each in fitted.history]
    assert logged(store, run, "round/loss") == [(each["round"], each["loss"]) for each in fitted.rounds]
    (child,) = store.search_runs(["0"], "run_name = 'second'")
    assert (child.data.tags["mlflow.parentRunId"], child.info.status) == (run.info.run_id, "FINISHED")


def test_a_failed_run_is_marked_and_a_resume_goes_on_in_it(store, tmp_path):
    with pytest.raises(SystemError):
        fit(st.MLflowCallback(run_name="resumed"), Crash(3), checkpoint_dir=tmp_path)
    assert [each.info.status for each in store.search_runs(["0"], "run_name = 'resumed'")] == ["FAILED"]
    fitted = fit(st.MLflowCallback(run_name="resumed"), checkpoint_dir=tmp_path, resume=True)
    (run,) = store.search_runs(["0"], "run_name = 'resumed'")
    assert run.info.status == "FINISHED"
    assert logged(store, run, "loss") == [(each["epoch"], each["loss"]) for each in fitted.history]


def test_tensorboard_reads_the_curves(tmp_path):
    fitted = fit(st.TensorBoardCallback(tmp_path / "logs"))
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    for name, records, step in (("val_accuracy", fitted.history, "epoch"), ("round/loss", fitted.rounds, "round")):
        expected = [(each[step], each[name.removeprefix("round/")]) for each in records]
        np.testing.assert_allclose([(each.step, each.value) for each in events.Scalars(name)], expected, rtol=1e-6)


def with_nulls_and_dates(spark):
    columns = {
        "count": "id % 7",
        "size": "id % 11 / 3",
        "kind": "elt(int(id % 3) + 1, 'a', '007', 'None')",
        "flag": "id % 2 = 0",
        "day": "date_add(date'2024-02-20', int(id % 30))",
        "instant": "timestamp_seconds(1709900000 + id * 3777)",
    }
    nullable = [f"if(id % 9 = {at}, null, {value}) {name}" for at, (name, value) in enumerate(columns.items())]
    return spark.range(0, 90, 1, 2).selectExpr("id", *nullable, "if(id % 7 < 3, 'yes', 'no') label"), list(columns)


def test_a_logged_model_has_a_signature_and_gives_transforms_answers_as_a_udf_and_when_served(spark, store):
    frame, names = with_nulls_and_dates(spark)
    fitted = brief_master().fit(st.MLPClassifier(hidden_layer_sizes=[8]), frame, features=names, epochs=2)
    expected = sorted(fitted.transform(frame).collect())
    with mlflow.start_run():
        uri = sparktrain.mlflow.log_model(fitted, probabilities=True).model_uri
    np.testing.assert_array_equal(sparktrain.mlflow.load_model(uri).flat_parameters, fitted.flat_parameters)
    pyfunc = mlflow.pyfunc.load_model(uri)
    assert pyfunc.metadata.signature.inputs.input_names() == names
    assert list(pyfunc.predict(pyfunc.input_example)) == pyfunc.metadata.signature.outputs.input_names()

    def assert_as_transform(found):
        assert [each["prediction"] for each in found] == [row.prediction for row in expected[: len(found)]]
        probabilities = [row.probability for row in expected[: len(found)]]
        np.testing.assert_allclose([each["probability"] for each in found], probabilities, atol=1e-6)

    udf = mlflow.pyfunc.spark_udf(spark, uri, env_manager="local")
    assert_as_transform([scores for _, scores in sorted(frame.select("id", udf()).collect())])
    records = [json.loads(row[1]) for row in sorted(frame.select("id", F.to_json(F.struct(names), NULLS)).collect())]

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["models", "serve", "-m", uri, "--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    environment = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    server = subprocess.Popen([sys.executable, "-m", "mlflow", *command], env=environment)

    def answer(rows):
        body, headers = json.dumps({"dataframe_records": rows}).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers)
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))["predictions"]

    def is_up():
        assert server.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        wait_until(is_up)
        assert_as_transform(answer(records))
        assert_as_transform([answer([each])[0] for each in records[:9]])  # A column is then nothing but null.
    finally:
        end_process(server)


def test_a_module_is_logged_only_with_trust(tmp_path):
    fitted = wrapper().fit(TorchModel(torch.nn.Linear(4, 2)), (X, Y), epochs=1)
    with pytest.raises(ValueError, match="trust=True"):
        sparktrain.mlflow.save_model(fitted, tmp_path / "model")
    sparktrain.mlflow.save_model(fitted, tmp_path / "model", trust=True)
    np.testing.assert_array_equal(mlflow.pyfunc.load_model(tmp_path / "model").predict(X), fitted.predict(X))
    with pytest.raises(ValueError, match="is code"):
        sparktrain.mlflow.load_model(str(tmp_path / "model"))


def test_a_model_of_which_no_example_can_be_made_up_is_saved_without_one(tmp_path):
    table = pd.DataFrame({"code": [Decimal("1.5"), Decimal("2.5")] * 10, "label": [0.0, 1.0] * 10})
    fitted = wrapper().fit(st.LinearRegression(), table, categorical=["code"], epochs=1)
    sparktrain.mlflow.save_model(fitted, tmp_path / "model")
    loaded = mlflow.pyfunc.load_model(tmp_path / "model")
    assert loaded.input_example is None
    np.testing.assert_array_equal(loaded.predict(table[["code"]]), fitted.predict(table))
