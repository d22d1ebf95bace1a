import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from support import blobs, wrapper

import sparktrain as st

pytestmark = pytest.mark.ecosystem
MARKUP = ["<script>console.error('ran')</script>", "<img src=x onerror=console.error(1)>", "</table>$\\oops{$ & é"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, "This test needs Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


def opened(browser, file):
    page, complaints, requests = browser.new_page(viewport={"width": 1000, "height": 800}), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri(), wait_until="networkidle")
    assert (complaints, requests) == ([], [file.as_uri()])
    assert page.locator("script, img, iframe").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 1000
    page.screenshot(path=file.with_suffix(".png"), full_page=True)
    return page


def test_markup_in_names_and_labels_is_shown_as_text(browser, tmp_path):
    x, y = blobs(300, classes=3)
    table = {MARKUP[0]: x[:, 0], MARKUP[1]: x[:, 1], MARKUP[2]: np.array(MARKUP)[y]}
    fitted = wrapper().fit(st.MLPClassifier(), table, label=MARKUP[2], validation=0.2, epochs=5)
    page = opened(browser, fitted.report(tmp_path / "markup.html"))
    assert page.locator(".matrix tr:first-child th").all_inner_texts()[1:] == sorted(MARKUP)
    counts = np.reshape(list(map(int, page.locator(".matrix td").all_inner_texts())), (3, 3))
    assert counts.tolist() == fitted.evaluation["confusion_matrix"]
    page.get_by_text("Columns (2)").click()
    assert page.locator("details[open] td:first-child").all_inner_texts() == MARKUP[:2]


def test_a_thousand_rounds_on_32_workers(browser, tmp_path):
    x, _ = blobs(32 * 100)
    trainer = wrapper(num_workers=32, batch_size=2, averaging_frequency=1)
    fitted = trainer.fit(st.LinearRegression(), (x, np.sin(x[:, 0])), validation=(x, np.sin(x[:, 0])), epochs=20)
    assert len(fitted.rounds) == 1000
    file = fitted.report(tmp_path / "long.html")
    assert file.stat().st_size < 2 * 2**20
    assert opened(browser, file).locator("svg text", has_text="worker ").count() == 32
