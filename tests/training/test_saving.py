import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support import ROOT

import sparktrain as st
from sparktrain.api.folders import open_folder
from sparktrain.data.encoding.layouts import digest
from sparktrain.storage import model_format

FIXTURES = ROOT / "tests/fixtures/format-1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "classifier", tmp_path / "model")


@pytest.mark.parametrize("name", ["classifier", "regressor"])
def test_format_1_opens_whole(name):
    """The fixtures are never written again. They hold every kind of column, and what they predicted when saved."""
    model, expected = st.load(FIXTURES / name), json.loads((FIXTURES / "expected.json").read_text())
    rows = pd.DataFrame(expected["rows"]).astype({"at": "datetime64[us]"})
    rows["wide"] = [np.eye(300)[index] for index in rows["wide"]]
    predicted = model.predict_proba(rows) if model.classes else model.predict(rows)
    np.testing.assert_allclose(predicted, expected[name], rtol=1e-5)
    assert [each["epoch"] for each in model.history] == [1, 2]
    assert model.state.updater_state.shape == (2, len(model.flat_parameters))
    assert model.rounds and model.stats.events and model.config["num_workers"] == 2


def test_format_1_keeps_its_own_encoding():
    model = st.load(FIXTURES / "classifier")
    assert not any(getattr(each, "outliers", None) for each in model.encoder.features)
    assert {each.folds for each in model.encoder.features if each.kind == "hashed"} == {"all"}


def test_format_2_opens_whole():
    """It has placeholders, a long tail, ids and words, times as categories, a Vector's layout and thresholds."""
    folder = FIXTURES.with_name("format-2")
    model, expected = st.load(folder / "classifier"), json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(model.predict_proba(expected["rows"]), expected["probability"], rtol=1e-5)
    assert model.predict(expected["rows"]).tolist() == expected["prediction"]
    assert (model.thresholds, model.encoder.layouts["v"].to_pylist()) == ([0.8, 0.2], [digest("a"), digest("b")])
    assert "income is 999,999,999" in model.feature_names


def test_a_parameter_servers_weights_open_as_a_row_table_from_formats_1_and_3():
    old, new = (st.load(FIXTURES.with_name(f"format-{version}") / "parameter-server").state for version in (1, 3))
    assert type(old) is type(new) and len(new.tables[0].keys) > 0 == new.parameters.size
    np.testing.assert_equal(vars(old.tables[0]), vars(new.tables[0]))


def edit(folder, old, new):
    text = (folder / "model.json").read_text()
    assert old in text
    (folder / "model.json").write_text(text.replace(old, new))


def tensors(folder):
    return next(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "model.json").unlink(), "has no model.json"),
        (lambda folder: (folder / "model.json").write_text('{"format": "spa'), "damaged: model.json is not JSON"),
        (lambda folder: (folder / "model.json").write_text("[]"), "not a sparktrain model"),
        (lambda folder: edit(folder, '"format_version": 1', '"format_version": 99'), "format version 99.*Upgrade"),
        (lambda folder: edit(folder, '"MLPClassifier"', '"os.system"'), "no class 'os.system'"),
        (lambda folder: tensors(folder).unlink(), "is missing"),
        (lambda folder: tensors(folder).write_bytes(tensors(folder).read_bytes()[:-1] + b"x"), "checksum"),
    ],
)
def test_a_damaged_model_is_refused_with_the_cause(folder, damage, words):
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        st.load(folder)


def test_overwriting_replaces_the_model_and_nothing_else(folder):
    (folder / "notes.txt").write_text("mine")
    st.load(FIXTURES / "regressor").save(folder, overwrite=True)
    assert st.load(folder).classes is None
    assert sorted(path.suffix for path in folder.iterdir()) == [".json", ".safetensors", ".txt"]


def test_a_failed_save_leaves_the_earlier_model(folder):
    # The new manifest cannot be written, but the tensors can.
    (folder / model_format.Save.RECORD / "in the way").mkdir(parents=True)
    with pytest.raises(OSError):
        st.load(FIXTURES / "regressor").save(folder, overwrite=True)
    assert st.load(folder).classes == ["no", "yes"]


def test_strided_arrays_are_saved_by_value(tmp_path):
    array = np.arange(12.0).reshape(3, 4).T
    model_format.write(open_folder(tmp_path), {"array": array}, {}, overwrite=False)
    np.testing.assert_array_equal(model_format.read(open_folder(tmp_path))[0]["array"], array)
