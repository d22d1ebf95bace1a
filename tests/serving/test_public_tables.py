"""Each public table's graph, in an environment that has onnxruntime and nothing of sparktrain."""

import os
import pickle
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from graphs import assert_scores_alike, feed, session_of
from support import ROOT, run_python, wrapper

import sparktrain as st

DATA = ROOT.parent / "shared/data"
pytestmark = [
    pytest.mark.realdata,
    pytest.mark.skipif(not DATA.is_dir() and not os.environ.get("CI"), reason=f"{DATA} is absent"),
]
SERVE = """
import importlib.util, pathlib, pickle, onnxruntime
assert importlib.util.find_spec("sparktrain") is None
for folder in pathlib.Path("models").iterdir():
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    outputs = session.run(None, pickle.loads((folder / "inputs").read_bytes()))
    names = [each.name for each in session.get_outputs()]
    (folder / "outputs").write_bytes(pickle.dumps(dict(zip(names, outputs))))
"""


def bare_python(folder):
    run_python("-m", "venv", "--without-pip", folder)
    for name in ("numpy", "onnxruntime"):
        installed = Path(find_spec(name).origin).parent
        for each in filter(Path.exists, (installed, installed.with_suffix(".libs"))):
            (next(folder.glob("lib/*/site-packages")) / each.name).symlink_to(each)
    return folder / "bin/python"


def spoiled(rows):
    """With nulls in every column, and categories that training never saw."""
    random = np.random.default_rng(0)
    for name in rows:
        if any(isinstance(each, str) for each in rows[name]):
            rows[name] = rows[name].astype(object).mask(random.random(len(rows)) < 0.05, "never seen")
        rows[name] = rows[name].mask(random.random(len(rows)) < 0.05)
    return rows


def test_onnxruntime_alone_matches_on_every_table(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tables, cases = runpy.run_path(ROOT / "benchmarks/public_tables.py"), {}
    for name in tables["LABELS"]:
        train, test = tables["split"](name)
        model = st.TabularRegressor() if name in tables["REGRESSIONS"] else st.TabularClassifier()
        options = {"categorical": list(train.columns.drop("label"))} if name == "amazon_access" else {}
        rows = train.sample(4000, random_state=0)
        fitted = wrapper(num_workers=1, batch_size=64).fit(model, rows, validation=0, epochs=1, **options)
        (folder := tmp_path / "models" / name).mkdir(parents=True)
        cases[folder] = fitted, spoiled(test[:1000].drop(columns="label"))
        (folder / "inputs").write_bytes(pickle.dumps(feed(session_of(fitted, folder), cases[folder][1])))
    run_python("-I", "-c", SERVE, python=bare_python(tmp_path / "bare"), cwd=tmp_path)
    assert len(cases) == 14
    for folder, (fitted, rows) in cases.items():
        assert_scores_alike(fitted, rows, pickle.loads((folder / "outputs").read_bytes()))
