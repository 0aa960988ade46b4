"""`longtail check` and `longtail coco-lt`."""

import json

import numpy as np
import pytest
from helpers import read_json, write_json

from longtail.cli import main
from longtail.data.coco_lt import INSTANCE_COUNTS


def test_check_describes_a_dataset_and_fails_on_a_fault(shapes, tmp_path, capsys):
    arguments = [
        "--images",
        str(shapes / "images"),
        "--object-centric",
        str(shapes / "object_centric"),
    ]
    main(["check", str(shapes / "train.json"), *arguments])
    text = capsys.readouterr().out
    assert (
        "red disc" in text
        and "rare" in text
        and "36 object-centric" in text
        and "No faults" in text
    )
    file = read_json(shapes / "train.json")
    file["images"][3]["width"] = 50
    with pytest.raises(SystemExit, match="1"):
        main(["check", str(write_json(tmp_path / "bad.json", file)), *arguments, "--json"])
    (fault,) = json.loads(capsys.readouterr().out)["faults"]
    assert "train_00004.jpg" in fault and "50×96" in fault


def test_the_coco_lt_builder_is_seeded_and_keeps_the_released_counts(tmp_path):
    pairs = [(image, category) for image in range(30) for category in range(80)]
    file = {
        "images": [{"id": n} for n in range(31)],
        "categories": [{"id": 2 * n, "name": str(n)} for n in range(80)],
        "annotations": [
            {"id": n, "image_id": i, "category_id": 2 * c} for n, (i, c) in enumerate(pairs)
        ],
    }
    source, splits = write_json(tmp_path / "coco.json", file), []
    for number, seed in enumerate((0, 0, 1)):
        main(
            [
                "coco-lt",
                str(source),
                "--output",
                str(tmp_path / f"{number}.json"),
                "--seed",
                str(seed),
            ]
        )
        splits.append(read_json(tmp_path / f"{number}.json"))
    assert splits[0] == splits[1] != splits[2] and len(splits[0]["images"]) == 30
    counts = np.bincount([a["category_id"] // 2 for a in splits[0]["annotations"]])
    assert (counts == np.minimum(INSTANCE_COUNTS, 30)).all()
    assert sum(INSTANCE_COUNTS) == 666_493
    assert np.bincount(np.digitize(INSTANCE_COUNTS, [20, 400, 8000])).tolist() == [4, 24, 32, 20]
