import re

import pytest
from support import ROOT, run_python

PAGES = [
    page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(spark, page, tmp_path, monkeypatch):
    """The manual's pages may use the session and the frames of the README's first fit."""
    monkeypatch.chdir(tmp_path)
    first_fit = re.search(r"```python\n(.*?)^master = ", (ROOT / "README.md").read_text(), re.S | re.M)[1]
    names = {"__name__": "__main__"}
    exec(first_fit, names)
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(compile(code, page.name, "exec"), names)


def test_the_demo_learns_the_digits():
    done = run_python(ROOT / "examples/digits.py")
    assert "epoch 15/15" in done.stderr
    assert float(re.search(r"Test accuracy: ([\d.]+)", done.stdout)[1]) > 0.95


def test_the_example_with_two_outputs_learns_both():
    scores = re.findall(r"Test \w+: ([\d.]+)", run_python(ROOT / "examples/two_outputs.py").stdout)
    assert [float(score) > 0.9 for score in scores] == [True, True]
