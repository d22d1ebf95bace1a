"""Finds and runs the programs in a manual. ``read`` gives the text of a file by its path in the repository."""

import re
import shlex
from pathlib import Path

from support import ROOT

from sparktrain.cli.main import main

STANDALONE = ("README.md", "docs/tutorial.md")


def read_today(path):
    return (ROOT / path).read_text()


def todays_pages():
    return ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


def blocks(read, page):
    """A page's Python. Most pages start from the session and the frames of the README's first fit."""
    own = re.findall(r"```python\n(.*?)```", read(page), re.S)
    if not own or page in STANDALONE:
        return own
    return [re.search(r"```python\n(.*?)^master = ", read("README.md"), re.S | re.M)[1], *own]


def commands(read, page):
    return re.findall(r"^\$ sparktrain (.*)", read(page).replace("\\\n", ""), re.M)


def run_blocks(read, page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
    names = {"__name__": "__main__"}
    for code in blocks(read, page):
        exec(compile(code, page, "exec"), names)


def run_commands(read, page, folder, monkeypatch):
    """Paths become absolute, because the session's JVM has another working folder."""

    def copy(match):
        (path := Path(folder, match[0])).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(read(match[0]))
        return str(path)

    monkeypatch.chdir(folder)
    for line in commands(read, page):
        line = re.sub(r"\b(examples|conf)/\S+", copy, line).replace("--out ", f"--out {folder}/")
        assert main(shlex.split(line)) == 0, line
