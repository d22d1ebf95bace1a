import re
import shlex

import pytest
from support import ROOT, run_python

from sparktrain.cli.main import main

PAGES = [
    page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if "```python" in page.read_text()
]


SLOW = {"notebooks.md": pytest.mark.ecosystem, "pipelines.md": pytest.mark.ecosystem}


@pytest.mark.parametrize("page", [pytest.param(each, id=each.name, marks=SLOW.get(each.name, ())) for each in PAGES])
def test_a_pages_examples_run_in_order(spark, page, tmp_path, monkeypatch):
    """The manual's pages may use the session and the frames of the README's first fit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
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


def test_the_reference_is_up_to_date():
    """Run ``make reference`` after changing a public docstring, signature or flag."""
    assert run_python(ROOT / "docs/make_reference.py").stdout == (ROOT / "docs/reference.md").read_text()


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.ecosystem
@pytest.mark.parametrize("page", ["README.md", "docs/command-line.md"])
def test_a_pages_commands_run_in_order(spark, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^\$ sparktrain (.*)", (ROOT / page).read_text().replace("\\\n", ""), re.M)
    assert lines
    for line in lines:  # The session's JVM has another working folder.
        line = re.sub(r"\b(examples|conf)/", rf"{ROOT}/\g<0>", line).replace("--out ", f"--out {tmp_path}/")
        assert main(shlex.split(line)) == 0
