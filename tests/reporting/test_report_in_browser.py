"""The report in headless Chromium. One browser and one report serve every test."""

import shutil
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support import CHEAP, CHEAP_INPUTS, write_tables

import egocache
from egocache.cache_schema.coverage import entry_path

SMALL = {**CHEAP_INPUTS, "width": 16, "cross_layers": 1, "epochs": 2, "learning_rate": 0.01}
MARKUP = "</script><img src=x><b>{{ 7 * 7 }} & <!--"
RUNS = {"<i>deaf": {"audio": None}, "full_" + "long_name_" * 9: {}}
PHONE = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture(scope="module")
def made(browser, _learnable, tmp_path_factory):
    """Two runs on five val clips. One of those lacks its sound features, and three train clips are faulty."""
    folder = tmp_path_factory.mktemp("report")
    data = shutil.copytree(_learnable.parent / "data", folder / "data")
    tables = {name: pd.read_csv(data / f"{name}.csv", dtype=str) for name in ("clips", "utterances", "boxes")}
    tables["clips"].loc[4:, "split"] = "val"
    tables["utterances"]["text"] = MARKUP + tables["utterances"]["clip"].replace({"clip7": "the train is late"})
    rows = [table.replace({"clip": {"clip8": f"clip8{MARKUP}"}}).to_dict("records") for table in tables.values()]
    cache = folder / "cache"
    egocache.extract(write_tables(data, *rows), stages=CHEAP, cache=cache)
    runs = [
        egocache.train_head("egoadapt", out=folder / name, settings=SMALL | own, cache=cache).run
        for name, own in RUNS.items()
    ]

    (data / "clip0.mp4").write_bytes(b"not a video")
    (data / "clip1.mp4").write_bytes(b"")
    egocache.extract(stages=CHEAP, cache=cache)
    opened = egocache.open(cache)
    for clip in "clip2", "clip4":
        shutil.rmtree(entry_path(opened.store, opened.recipe("loudness"), opened.clip(clip)))
    egocache.report(*runs, out=folder / "report.html", cache=cache, skip_incomplete=True)
    return SimpleNamespace(path=folder / "report.html", runs=runs, cache=cache)


@pytest.fixture
def page(browser, made):
    """The test fails if the page logs anything, or asks for anything but itself."""
    opened = browser.new_page(offline=True)
    opened.set_default_timeout(10_000)
    complaints, requests = [], []
    opened.on("console", lambda message: complaints.append(message.text))
    opened.on("pageerror", lambda error: complaints.append(error.message))
    opened.on("request", lambda request: requests.append(request.url))
    opened.goto(made.path.as_uri())
    yield opened
    opened.close()
    assert not complaints
    assert [url for url in requests if url.startswith(("http", "file")) and not url.endswith("report.html")] == []


def listed(page, search):
    page.fill("#search", search)
    return page.locator("#list a > span").all_inner_texts()


def open_clip(page, name):
    page.click(f"#list a[title^={name}]")
    page.wait_for_selector(f"#clip-title:has-text('{name}'):focus")


def test_text_stays_text_and_every_picture_loads(page):
    assert page.locator("#runs td .run").all_inner_texts() == list(RUNS)
    assert {"Calibration", "Tuning loss", "Faces removed"} <= set(page.locator("#runs figcaption").all_inner_texts())
    assert "contains people's faces" in page.inner_text("#privacy")
    assert listed(page, "<!--CLIP8") == [f"clip8{MARKUP}"]
    open_clip(page, "clip8")
    assert page.locator("#transcript .words").all_inner_texts() == [f"{MARKUP}clip8"] * 13
    assert page.locator("#timeline rect[data-row]").count() == 13
    assert page.locator("#samples img").count() >= 4
    assert page.evaluate("Promise.all([...document.images].map(image => image.decode())).then(all => all.length)") > 4
    assert page.locator("i, img[src=x]").count() == 0


def test_runs_are_compared_on_the_same_clips_as_compare_does(page, made):
    compared = egocache.compare(*made.runs, cache=made.cache, skip_incomplete=True)
    assert compared.shared_rows == 48 < egocache.evaluate(made.runs[0], cache=made.cache).utterances
    assert page.locator("#runs .map").all_inner_texts() == [f"{row.map:.1f}" for row in compared.rows]
    gain, (low, high) = compared.rows[1].gain, compared.rows[1].interval
    assert page.locator("#runs .gain").last.inner_text().split() == f"{gain:+.1f} {low:+.1f} to {high:+.1f}".split()
    assert "left out for all: clip4." in page.inner_text("#caption")
    assert "pose=grey@" in page.inner_text("#runs table")


def test_each_faulty_clip_has_its_own_cause_and_a_mark(page):
    problems = page.locator("#coverage tr:has-text('loudness@') .problems p").all_inner_texts()
    for clips, cause in ("clip0", "not a video"), ("clip1", "is empty"), ("clip2, clip4", "not extracted"):
        assert [text for text in problems if f": {clips} (" in text and cause in text]
    assert "loudness failed" in page.inner_text("#list a[title=clip1]")
    assert not page.inner_text("#list a[title=clip3] .wrong")
    page.click("#coverage a:text-is('clip1')")
    page.wait_for_selector("#clip-problems:has-text('is empty')")


def test_marks_and_counts_are_explained(page):
    open_clip(page, "clip7")
    keys = " ".join(page.locator("#clips .key").all_inner_texts())
    assert all(words in keys for words in ("white dots", "lines", "“Face” is", "red"))
    counts = [page.locator(f"#transcript td.wrong:nth-last-child({column})").count() for column in (2, 1)]
    assert page.locator("#list a[title=clip7] .run").all_inner_texts() == [f"{count} wrong" for count in counts]
    for name, count in zip(RUNS, counts, strict=True):
        assert f"{count} wrong by {name}" in page.inner_text("#clip-title")


def test_a_mistake_leads_to_its_row_and_picture_every_time(page):
    card = page.locator("#mistakes figure:has(img)").first
    assert ": score 0." in card.locator("b").inner_text()
    assert card.locator(".speaker").inner_text().startswith("Speaker a, in view ")
    for _ in range(2):
        card.locator("a").click()
        row = page.wait_for_selector("#transcript [aria-current=true]:focus")
        assert 0 < row.bounding_box()["y"] < page.viewport_size["height"]
        assert row.query_selector(".wrong").inner_text() in card.locator("b").inner_text()
        assert page.get_attribute("#samples [aria-current=true] img", "src") == card.locator("img").get_attribute("src")


def test_zooming_keeps_the_marked_utterance_in_its_place(page):
    open_clip(page, "clip7")
    page.click("#transcript [data-row='10']")
    centres = []
    for zoom in "0", "2", "3":
        page.fill("#zoom", zoom)
        bar = page.locator("#timeline [aria-current=true]").bounding_box()
        centres.append(bar["x"] + bar["width"] / 2)
    assert np.ptp(centres) < 5


def test_the_keyboard_reaches_the_transcript_without_passing_every_clip(page):
    page.focus("#order")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    assert page.evaluate("document.activeElement.title") == "clip1"
    page.focus("#order")
    for _ in range(3):  # the list, the zoom, and the transcript
        page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "transcript"


def test_search(page):
    assert listed(page, " clip3\N{NO-BREAK SPACE}") == ["clip3"]
    assert listed(page, "Train") == ["clip0", "clip1", "clip2", "clip3"]
    assert listed(page, '"train"') == listed(page, "train  is") == ["clip7"]
    page.press("#search", "Enter")
    page.wait_for_selector("#clip-title:has-text('clip7')")


@pytest.mark.parametrize("size", [PHONE, {"width": 1280, "height": 800}], ids=["phone", "desktop"])
def test_everything_fits_the_screen(page, size):
    page.set_viewport_size(size)
    open_clip(page, "clip7")
    assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
    right_edges = "nodes => nodes.map(node => node.getBoundingClientRect().right)"
    assert max(page.eval_on_selector_all("td, progress", right_edges)) <= size["width"]
    times = [each.bounding_box() for each in page.locator("#timeline text").all()]
    assert len(times) > 1
    assert all(first["x"] + first["width"] < second["x"] for first, second in pairwise(times))
    page.click("nav a[href='#mistakes']")
    assert page.locator("#mistakes h2").bounding_box()["y"] >= page.locator("header").bounding_box()["height"]


def test_synthetic_data_says_so_in_any_report(page):
    egocache.ingest(Path(egocache.__file__).parent / "demo/sample")
    egocache.report(faces=False)
    page.goto(Path("report.html").absolute().as_uri())
    assert page.locator(".notice:has-text('synthetic')").count() == 1
