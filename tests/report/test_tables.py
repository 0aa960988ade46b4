"""Seeds, tables for a paper, and what stands beside the figures."""

import csv
import shutil

import numpy as np
import pytest
from helpers import read_json, write_json

from longtail.cli import main
from longtail.data.cache import load_store
from longtail.evaluation.errors import confusions
from longtail.report.saved_run import SavedRun
from longtail.report.seeds import group_by_seed
from longtail.structures.predictions import Predictions

OVERLAP = "2 of the 8 test images are training images: a_b & <c>.jpg."


@pytest.fixture
def make_run(smoke_run, tmp_path, monkeypatch):
    """A copy of a run, with another seed, box AP, learning rate or record."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setattr("longtail.report.comparison.RESAMPLES", 3)

    def make(name, seed, ap=0.0, learning_rate=0.02, **record):
        run = shutil.copytree(smoke_run, tmp_path / name, ignore=shutil.ignore_patterns("*.pth"))
        description = read_json(run / "run.json")
        description["config"] |= {"SEED": seed, "OUTPUT_DIR": name}
        description["config"]["SOLVER"]["BASE_LR"] = learning_rate
        write_json(run / "run.json", description)
        results, provenance = (run / "scenes" / f"{n}.json" for n in ("results", "provenance"))
        ((dataset, scores),) = read_json(results).items()
        scores["bbox"]["AP"] = ap
        write_json(results, {dataset: scores})
        write_json(provenance, {dataset: read_json(provenance)[dataset] | record})
        return run

    return make


def test_only_runs_that_differ_in_seed_alone_are_grouped(make_run):
    runs = [
        *(make_run(f"r50_seed{seed}", seed) for seed in (1, 12)),
        *(make_run(f"slow/{seed}", seed, learning_rate=0.001) for seed in (1, 2)),
        make_run("same_seed", 1),
        make_run("other_labels", 3, annotations_digest="0"),
    ]
    groups = group_by_seed(list(map(SavedRun, runs)))
    sizes = {name: len(members) for name, members in groups.items()}
    assert sizes == {"r50": 2, "slow": 2, "same_seed": 1, "other_labels": 1}


def test_every_format_has_the_mean_the_deviation_and_the_notes(make_run, tmp_path):
    for seed, ap in (1, 10.0), (2, 14.0):
        make_run(f"cab_1x_{seed}", seed, ap)
    make_run("=50%|_", 1, 20.0, learning_rate=0.001, notes=[OVERLAP])
    for suffix in ("md", "tex", "csv"):
        main(["report", "cab_1x_1", "cab_1x_2", "=50%|_", "--table", f"table.{suffix}"])

    markdown, latex, page = (
        (tmp_path / name).read_text() for name in ("table.md", "table.tex", "comparison.html")
    )
    assert r"| box | cab\_1x | 2 | 12.0 ± 2.8 |" in markdown
    assert r"| box | =50%\|\_<sup>a</sup> | 1 | 20.0 |" in markdown and "training" in markdown
    assert r"box & cab\_1x & 2 & 12.0 $\pm$ 2.8 &" in latex
    assert r"=50\%\textbar{}\_$^{a}$" in latex and r"a\_b \& \textless{}c" in latex
    assert "12.0 ± 2.8" in page and "a_b &amp; &lt;c&gt;.jpg" in page and "<c>" not in page
    with (tmp_path / "table.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["kind"] == "box"]
    assert [[row[key] for key in ("run", "AP", "AP std", "notes")] for row in rows] == [
        ["cab_1x", "12.0", "2.8284", ""],
        ["'=50%|_", "20.0", "", OVERLAP],
    ]


@pytest.mark.parametrize("table", ["table.txt", "run/report.csv"])
def test_a_table_that_cannot_be_written_is_refused(table, make_run, capsys):
    make_run("run", 1)
    with pytest.raises(SystemExit):
        main(["report", "run", "--table", table])
    assert table in capsys.readouterr().err


def test_the_page_names_the_weights_and_uses_the_stored_thresholds(make_run, shapes):
    names = [category["name"] for category in read_json(shapes / "val.json")["categories"]]
    run = make_run("run", 1, thresholds=dict.fromkeys(names, 0.7))
    objects = read_json(shapes / "val.json")["annotations"]
    found = [one | {"score": 0.9 if row % 2 else 0.5} for row, one in enumerate(objects)]
    write_json(run / "scenes/predictions_val.json", found)
    main(["report", "run"])
    page, (record,) = (run / "report.html").read_text(), SavedRun(run).final.provenance.values()
    assert record.weights_digest in page and "INPUT.MIN_SIZE_TEST" in page
    shown = len(objects) // 2
    recall, f1 = 100 * shown / len(objects), 200 * shown / (shown + len(objects))
    cells = (len(objects), shown, "100.0", f"{recall:.1f}", f"{f1:.1f}")
    assert "".join(f"<td>{cell}</td>" for cell in cells) in page.replace("\n", "")


def test_changed_test_labels_are_not_analysed_beside_old_scores(make_run):
    run = make_run("run", 1, annotations_digest="0")
    main(["report", "run"])
    assert "has changed since these scores were made" in (run / "report.html").read_text()


def test_confused_pairs_count_the_best_shown_detection_on_each_object(tmp_path):
    boxes = np.array([[x, 0, 20, 20] for x in (0, 30, 60, 90, 90)], float)
    objects = zip(boxes.tolist(), (0, 0, 0, 0, 1), strict=True)  # the last two overlap
    content = {
        "images": [{"id": 1, "height": 50, "width": 120, "file_name": "1.jpg"}],
        "categories": [{"id": n, "name": str(n)} for n in range(3)],
        "annotations": [{"image_id": 1, "category_id": c, "bbox": box} for box, c in objects],
    }
    store = load_store(write_json(tmp_path / "val.json", content))
    place, category, scores = np.array([0, 1, 1, 2, 3]), [1, 1, 0, 2, 1], [0.9, 0.6, 0.8, 0.6, 0.9]
    found = Predictions(0 * place, np.array(category), boxes[place], np.array(scores))
    assert confusions(store, found, np.array([0.5, 0.5, 0.7])) == {(0, 1): 1}
