"""Pseudo-labels on generated pictures whose objects are known."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import read_json, run_smoke
from torchvision.ops import box_iou

from longtail.cli import main
from longtail.data.datasets import load_dataset
from longtail.data.synthetic import CLASSES, object_centric_image
from longtail.mosaicos.pseudo_labels import job

CLASSIFIER = "{NAME: test_resnet, SIZE: 48, EPOCHS: 40, IMS_PER_BATCH: 32, BASE_LR: 0.05}"


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """A folder of pictures with small objects, and each file's true box."""
    folder, rng, boxes = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0), {}
    for name in CLASSES:
        (folder / name).mkdir()
        for number in range(8):
            picture, boxes[folder / name / f"{number}.png"] = object_centric_image(
                name, 96, rng, (0.3, 0.5)
            )
            cv2.imwrite(folder / name / f"{number}.png", picture)
    return folder, boxes


def label(run, pictures, output, method, *options):
    main(
        [
            "pseudo-label",
            str(run),
            str(pictures[0]),
            "--output",
            str(output),
            "--method",
            method,
            *options,
        ]
    )
    return load_dataset(str(output))


def own_classes(dataset):
    """Whether each box has the class of its picture's folder."""
    folders = [
        Path(path.decode()).parent.name for path in dataset.paths[dataset.store.object_images]
    ]
    return np.array(folders) == np.array(CLASSES)[dataset.store.category]


@pytest.mark.parametrize("method", ["calibrated-relabelled", "lore"])
def test_the_boxes_fit_better_than_the_whole_picture(method, learned_run, pictures, tmp_path):
    dataset = label(
        learned_run,
        pictures,
        tmp_path / "labels.json",
        method,
        "PSEUDO_LABELS.LORE.CLASSIFIER",
        CLASSIFIER,
    )
    store = dataset.store
    truth = torch.tensor(
        np.array([pictures[1][Path(path.decode()).resolve()] for path in dataset.paths])
    )
    boxes = torch.tensor(np.hstack([store.boxes[:, :2], store.boxes[:, :2] + store.boxes[:, 2:]]))
    whole = torch.tensor(np.hstack([0 * dataset.sizes, dataset.sizes[:, ::-1]])).double()
    ours, baseline = (
        box_iou(boxes, truth[store.object_images]).diag().mean(),
        box_iou(whole, truth).diag().mean(),
    )
    print(f"{method}: IoU {ours:.2f}, whole picture {baseline:.2f}")
    assert len(dataset) > 80 and own_classes(dataset).all() and ours > 2 * baseline
    assert {path.name for path in tmp_path.iterdir()} == {"labels.json", ".longtail-pseudo-label"}


def test_calibration_adds_boxes_and_relabelling_changes_classes(learned_run, pictures, tmp_path):
    plain, calibrated, relabelled = (
        label(learned_run, pictures, tmp_path / f"{m}.json", m)
        for m in ("detector", "calibrated", "relabelled")
    )
    assert (
        {*map(tuple, relabelled.store.boxes)}
        <= {*map(tuple, plain.store.boxes)}
        < {*map(tuple, calibrated.store.boxes)}
    )
    assert own_classes(relabelled).all() and not own_classes(calibrated).all()


def test_a_stopped_job_goes_on_from_where_it_was(learned_run, pictures, tmp_path, monkeypatch):
    label(learned_run, pictures, tmp_path / "whole.json", "detector")
    work, calls = job._label, []

    def stop_at_the_fourth(*args):
        calls.append(args)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return work(*args)

    monkeypatch.setattr(job, "_label", stop_at_the_fourth)
    with pytest.raises(SystemExit):
        label(learned_run, pictures, tmp_path / "stopped.json", "detector")
    for _ in range(2):
        label(learned_run, pictures, tmp_path / "stopped.json", "detector")
    assert len(calls) == 8 + 1 and read_json(tmp_path / "stopped.json") == read_json(
        tmp_path / "whole.json"
    )


def test_another_file_is_not_overwritten(learned_run, pictures, tmp_path):
    (tmp_path / "mine.json").write_text("{}")
    with pytest.raises(SystemExit):
        label(learned_run, pictures, tmp_path / "mine.json", "detector")
    assert (tmp_path / "mine.json").read_text() == "{}"


def test_a_mosaic_stage_and_the_mosaic_command_read_the_file(
    learned_run, pictures, shapes, tmp_path
):
    label(learned_run, pictures, tmp_path / "labels.json", "relabelled")
    run = run_smoke(
        shapes,
        tmp_path / "run",
        {"INPUT.MOSAIC.BOXES": tmp_path / "labels.json", "DATASETS.OBJECT_CENTRIC": ""},
    )
    assert "Mosaics and their boxes" in (run / "report.html").read_text()
    main(
        [
            "mosaic",
            str(tmp_path / "labels.json"),
            "--output",
            str(tmp_path / "mosaics"),
            "--count",
            "3",
        ]
    )
    assert 12 <= len(read_json(tmp_path / "mosaics" / "annotations.json")["annotations"]) < 24
