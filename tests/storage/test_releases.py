"""What each release stored opens whole. ``releases.py`` wrote the folders, with that release's own code."""

import json
import shutil

import numpy as np
import pytest
from storage import releases
from support import ROOT

import sparktrain as st

FIXTURES = ROOT / "tests/fixtures"
WITH_A_FRACTION = ("tabular", "tabular-counts", "quantiles")
SPLIT_ANOTHER_WAY = ("release-0.1", "release-0.2", "release-0.3")


def stored(names):
    found = [(folder, json.loads((folder / "expected.json").read_text())) for folder in FIXTURES.glob("release-*")]
    return [
        pytest.param(name, folder / name, expected[name], id=f"{folder.name}-{name}")
        for folder, expected in sorted(found)
        for name in names
        if name in expected
    ]


def assert_answers(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("name", "folder", "expected"), stored([*releases.CASES, "parameter-server"]))
def test_a_model_predicts_as_it_did_also_when_saved_again(name, folder, expected, tmp_path):
    model = releases.CASES[name][0]() if name in ("torch", "autoencoder", "keras") else None
    fitted = st.load(next(folder.glob("round-*"), folder), module=model)
    fitted.save(tmp_path / "again")
    row = releases.rows(6, 1).iloc[0].to_dict()
    for own in (fitted, st.load(tmp_path / "again", module=model)):
        assert_answers(releases.answers(own), expected["answers"])
        if name != "histories":  # It scores no single rows.
            assert_answers((own.predict_proba if own.classes else own.predict)(row), expected["answers"][:1])
    assert fitted.history and fitted.rounds and fitted.config["epochs"] == 2


@pytest.mark.parametrize(("name", "folder", "expected"), stored(releases.CASES))
def test_a_checkpoint_trains_on(name, folder, expected, tmp_path, caplog):
    fitted = releases.fit(name, checkpoint_dir=shutil.copytree(folder, tmp_path / name), resume=True)
    assert [epoch["epoch"] for epoch in fitted.history] == [1, 2]
    has_other_rows = name in WITH_A_FRACTION and folder.parent.name in SPLIT_ANOTHER_WAY
    assert ("held out other rows" in caplog.text) == has_other_rows
    found, final, paused = map(np.array, (releases.answers(fitted), expected["final answers"], expected["answers"]))
    if has_other_rows:  # The last epoch has other rows, and so only goes the way that the release's did.
        ours, theirs = (np.ravel(answers - paused) for answers in (found, final))
        assert ours @ theirs > 0.8 * np.linalg.norm(ours) * np.linalg.norm(theirs)
        assert 1 / 3 < np.linalg.norm(ours) / np.linalg.norm(theirs) < 3
    else:
        assert_answers(found, final, 1e-3)


@pytest.mark.ecosystem
@pytest.mark.parametrize(("name", "folder", "expected"), stored(["mlflow"]))
def test_an_mlflow_folder_opens(name, folder, expected, tmp_path):
    import mlflow

    from sparktrain.mlflow import load_model

    (shutil.copytree(folder, tmp_path / name) / "code").mkdir()
    assert_answers(releases.answers(load_model(str(tmp_path / name))), expected["answers"])
    served = mlflow.pyfunc.load_model(str(tmp_path / name))
    assert served.predict(releases.rows(6, 1)[releases.DENSE]).tolist() == expected["predictions"]


@pytest.mark.parametrize(("name", "folder", "expected"), stored(["pipeline"]))
def test_an_estimator_and_its_stage_open(spark, name, folder, expected):
    from sparktrain.ml import SparkTrainRegressor, SparkTrainRegressorModel

    assert SparkTrainRegressor.load(str(folder / "estimator")).getModel() == st.LinearRegression(loss="huber", delta=20)
    scored = SparkTrainRegressorModel.load(str(folder / "stage")).transform(releases.spark_rows(spark, 6, 1))
    assert_answers([row.prediction for row in scored.collect()], expected["answers"])
