import re

import pytest
from compatibility import manual
from support import ROOT, run_example, run_python

SUITES = {
    f"docs/{page}.md": pytest.mark.ecosystem
    for page in (
        "fine-tuning",
        "histories",
        "ids",
        "keras",
        "monitoring",
        "notebooks",
        "pipelines",
        "ranking",
        "recipes",
    )
}
SUITES |= dict.fromkeys(["README.md", "docs/tutorial.md"], pytest.mark.smoke)


def pages_with(find):
    return [page for page in manual.todays_pages() if find(manual.read_today, page)]


@pytest.mark.parametrize("page", [pytest.param(each, marks=SUITES.get(each, ())) for each in pages_with(manual.blocks)])
def test_a_pages_examples_run_in_order(spark, page, tmp_path, monkeypatch):
    manual.run_blocks(manual.read_today, page, tmp_path, monkeypatch)


@pytest.mark.ecosystem
@pytest.mark.parametrize("page", pages_with(manual.commands))
def test_a_pages_commands_run_in_order(spark, page, tmp_path, monkeypatch):
    manual.run_commands(manual.read_today, page, tmp_path, monkeypatch)


@pytest.mark.ecosystem
def test_the_demo_learns_the_digits():
    done = run_python(ROOT / "examples/digits.py")
    assert "epoch 15/15" in done.stderr
    assert float(re.search(r"Test accuracy: ([\d.]+)", done.stdout)[1]) > 0.95


def test_the_example_with_two_outputs_learns_both():
    scores = re.findall(r"Test \w+: ([\d.]+)", run_example("two_outputs.py"))
    assert [float(score) > 0.9 for score in scores] == [True, True]


@pytest.mark.ecosystem
def test_the_example_with_png_files_learns_the_digits(spark):
    assert float(re.search(r"Test accuracy: ([\d.]+)", run_example("png_files.py"))[1]) > 0.9


def test_the_two_towers_learn_tastes_and_serve_new_users_from_their_facts():
    known, new = map(float, re.findall(r": ([\d.]+)", run_example("two_towers.py")))
    assert known > 0.95 and 0.7 < new < known


def test_the_reference_is_up_to_date():
    """Run ``make reference`` after changing a public docstring, signature or flag."""
    assert run_python(ROOT / "docs/make_reference.py").stdout == (ROOT / "docs/reference.md").read_text()


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_page_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken


def test_the_readme_lists_every_page():
    readme = manual.read_today("README.md")
    assert not [page for page in manual.todays_pages()[1:] if f"]({page})" not in readme]
