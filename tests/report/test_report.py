import csv
import os
import shutil

import pytest
from helpers import read_json, run_smoke, write_json

from longtail.cli import main
from longtail.report.comparison import compare
from longtail.report.saved_run import SavedRun

ODD_NAMES = ["<script>alert(1)</script>", "=1+1", "$\\frac{$", "猫 \x1b[2J[red]", 'a,"b"\nc']


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("no Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test if it logs, asks, or requests anything."""
    page, trouble = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request),
    )

    def visit(path):
        page.goto(path.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield visit
    assert trouble == []


def test_the_page_opens_offline_and_its_table_sorts(learned_run, visit):
    page = visit(learned_run / "report.html")
    titles = " ".join(page.locator("h3, h4").all_inner_texts())
    for part in (
        "by stage",
        "Box head's",
        "RPN's",
        "box scale",
        "IoU",
        "each object",
        "Precision",
        "false alarms",
    ):
        assert part in titles
    (scores,) = read_json(learned_run / "results.json").values()
    assert f"Box AP is {scores['bbox']['AP']:.1f}" in page.locator(".findings").inner_text()

    def column(number):
        return page.locator(f".classes td:nth-child({number})").all_inner_texts()

    page.get_by_role("button", name="training objects").click()
    counts = [int(text) for text in column(4)]
    assert counts == sorted(counts) and len(set(counts)) > 5
    page.get_by_role("button", name="training objects").click()
    assert [int(text) for text in column(4)] == counts[::-1]
    page.get_by_role("button", name="class").click()
    assert column(1) == sorted(column(1))


def test_names_stay_text(shapes, tmp_path, visit, capsys):
    settings = {}
    for key, split in (("DATASETS.TRAIN", "train"), ("DATASETS.TEST", "val")):
        file = read_json(shapes / f"{split}.json")
        for category, name in zip(file["categories"][::-1], ODD_NAMES, strict=False):
            category["name"] = name
        settings[key] = write_json(tmp_path / f"<i>{split}.json", file)
    run = run_smoke(shapes, tmp_path / "<b>run", settings)
    main(["check", str(settings["DATASETS.TRAIN"])])
    main(
        [
            "predict",
            str(run),
            str(shapes / "images" / "val_00001.jpg"),
            "--output",
            str(tmp_path),
            "--threshold",
            "0",
        ]
    )
    terminal = "".join(capsys.readouterr())
    assert "\x1b" not in terminal and "[red]" in terminal
    page = visit(run / "report.html")
    assert set(ODD_NAMES[:3]) <= set(page.locator(".classes td").all_inner_texts())
    assert page.locator("h2").inner_text() == "<b>run" and page.locator("script").count() == 1
    with (run / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        names = [row["class"] for row in csv.DictReader(file)]
    assert names[::-1][:5] == [ODD_NAMES[0], "'=1+1", *ODD_NAMES[2:]]


def test_differences_and_their_intervals(learned_run, tmp_path, visit):
    worse = shutil.copytree(learned_run, tmp_path / "worse")
    found = read_json(worse / "train" / "predictions_val.json")
    write_json(worse / "train" / "predictions_val.json", [r for r in found if r["image_id"] % 2])
    analyses = {
        name: [SavedRun(path).analyse(True)]
        for name, path in (("a", learned_run), ("same", learned_run), ("worse", worse))
    }
    rows = {(kind, name): differences for kind, name, differences in compare(analyses)}
    assert rows["box", "same"][0] == (0, 0, 0) and not rows["mask", "same"][0].is_clear
    loss = rows["box", "worse"][0]
    assert loss.low < loss.value < loss.high < 0
    main(["report", str(learned_run), str(worse), "--output", str(tmp_path / "both.html")])
    assert (
        visit(tmp_path / "both.html").locator("#differences .worse").first.inner_text()
        == f"{loss.value:+.1f}"
    )


def test_runs_on_different_test_sets_are_not_compared(learned_run, smoke_run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["report", str(learned_run), str(smoke_run), "--output", str(tmp_path / "both.html")])
    assert "different annotations" in capsys.readouterr().err


def test_a_run_whose_data_has_gone_still_has_a_report(shapes, tmp_path, no_report, monkeypatch):
    run = run_smoke(shutil.copytree(shapes, tmp_path / "data"), tmp_path / "run")
    shutil.rmtree(tmp_path / "data")
    monkeypatch.undo()
    main(["report", str(run)])
    page = (run / "report.html").read_text()
    assert "val.json does not exist" in page and "regression loss" in page
