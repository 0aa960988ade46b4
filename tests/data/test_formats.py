"""Finding a dataset's splits, and getting the same from every format."""

import json
import shutil

import numpy as np
import pytest
from dataset_layouts import (
    DATA,
    LAYOUTS,
    LIST,
    NAMES,
    ONE_OF_EACH,
    coco_text,
    put,
    read,
    write,
    zipped,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from longtail.check import check
from longtail.cli import main
from longtail.data.cache import load_store
from longtail.data.formats import (
    find_splits,
    is_dataset,
    split_name,
)
from longtail.errors import UserError


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_splits_and_boxes(layout, tmp_path):
    folder = write(tmp_path / "my test", layout)
    for path in (folder, zipped(folder)):
        assert is_dataset(path)
        assert {split.name: read(f"{path}:{split.name}") for split in find_splits(path)} == DATA
    findings = check(folder)
    assert not findings.faults and not findings.notes
    assert set(findings.repaired) <= {f"{s}: missing or zero areas, measured" for s in DATA}


boxes = st.tuples(
    st.integers(0, 2),
    st.integers(0, 39),
    st.integers(0, 24),
    st.integers(40, 80),
    st.integers(25, 50),
)
stems = st.text("ab7 ._é-", min_size=1, max_size=5).map("x{}y".format)


@settings(max_examples=15)
@given(st.dictionaries(stems, st.lists(boxes, min_size=1, max_size=4), min_size=1, max_size=3))
def test_any_boxes_survive_every_format(tmp_path_factory, images):
    data = {"train": images, "val": DATA["val"]}
    for layout in ONE_OF_EACH:
        assert read(f"{write(tmp_path_factory.mktemp('any'), layout, data)}:train") == images


@settings(max_examples=25)
@pytest.mark.parametrize("layout", ["Roboflow YOLO", "VOC and CVAT", "LabelMe", "CVAT LabelMe"])
@given(
    st.floats(0, 1),
    st.integers(0, 6),
    st.sampled_from([b"", b"nan", b"-", b"1e999", b"\xff", b" "]),
)
def test_any_damage_to_a_label_file_is_read_or_refused(layout, tmp_path_factory, at, cut, insert):
    folder = write(tmp_path_factory.mktemp("damage"), layout)
    path = folder / LAYOUTS[layout][1].format(split="train", long="train", name="a")
    text = path.read_bytes()
    start = int(at * len(text))
    path.write_bytes(text[:start] + insert + text[start + cut :])
    try:
        assert np.isfinite(load_store(f"{folder}:train").boxes).all()
    except UserError as error:
        assert str(folder) in str(error)


def test_every_format_gives_the_same_ap(tmp_path, capsys):
    found = {"e": [(2, 10, 10, 30, 34)], "d": [(1, 8, 8, 48, 36), (0, 0, 0, 9, 9)]}
    results = json.loads(coco_text(found))
    for detection in results["annotations"]:
        detection["score"] = 0.5
    path, scores = put(tmp_path / "predictions.json", json.dumps(results)), []
    for layout in ONE_OF_EACH:
        main(["score", str(write(tmp_path / layout, layout)), str(path), "--json"])
        scores.append(json.loads(capsys.readouterr().out)["bbox"])
    assert scores[0]["AP"] == pytest.approx(100 * (0.7 + 0.9 + 0) / 3)
    assert all(own == pytest.approx(scores[0]) for own in scores)


@pytest.mark.parametrize(
    ("layout", "part"),
    [
        ("Roboflow YOLO", "valid"),
        ("Roboflow YOLO", "valid/images"),
        ("Roboflow YOLO", "data.yaml:valid"),
        ("Ultralytics", "labels/val"),
        ("Label Studio YOLO", "classes.txt:val"),
        ("VOC and CVAT", "VOC:voc:val"),
        ("CVAT COCO", "annotations/instances_valid.json"),
    ],
)
def test_a_part_of_a_dataset_finds_its_images_and_names(layout, part, tmp_path):
    assert read(write(tmp_path, layout) / part) == DATA["val"]


def test_roles_choose_splits_and_a_bare_name_of_several_is_refused(tmp_path):
    folder = write(tmp_path, "Roboflow YOLO")
    with pytest.raises(UserError, match=r"several splits.*:train.*:val"):
        load_store(folder)
    assert [split_name(folder, role) for role in DATA] == [f"{folder}:train", f"{folder}:val"]
    (folder / "valid").rename(folder / "test")  # which data.yaml does not list
    assert read(split_name(folder, "val")) == DATA["val"]
    shutil.rmtree(folder / "test")
    assert read(split_name(folder, "train")) == DATA["train"]
    assert not is_dataset(put(tmp_path / "my.yaml", "DATASETS:\n  TRAIN: x\n"))


def test_training_images_that_are_listed_for_validation_too_are_no_split(tmp_path):
    put(
        write(tmp_path, "Ultralytics", {"train": DATA["train"]}) / "my.yaml",
        f"train: images/train\nval: images/train\n{LIST}",
    )
    assert read(tmp_path) == DATA["train"]


@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        (["Roboflow COCO", "Roboflow Darknet"], r"as coco .* and as yolo .*:coco or .*:yolo"),
        (["CVAT COCO", "COCO"], r"instances_train\.json and .*instances_train2017\.json"),
        (["Ultralytics", "Roboflow YOLO"], r"data\.yaml and .*my\.yaml"),
    ],
)
def test_two_possible_readings_are_both_named(layouts, message, tmp_path):
    for layout in layouts:
        write(tmp_path, layout)
    with pytest.raises(UserError, match=message):
        find_splits(tmp_path)


def test_a_run_inside_the_dataset_is_no_part_of_it(tmp_path):
    folder = write(tmp_path, "Roboflow Darknet")
    put(folder / "output/run.json", "{}")
    put(folder / "output/mosaic/pseudo_labels.json", coco_text(DATA["val"]))
    put(folder / "train/predictions.json", coco_text(DATA["train"]))
    put(folder / "train/yolo/labels/a.txt", "0 0.5 0.5 1 1")
    assert read(f"{folder}:train") == DATA["train"]


@pytest.mark.parametrize("start", [None, "// exported\n"])
def test_a_damaged_coco_file_is_an_error_and_not_an_absent_split(start, tmp_path):
    path = write(tmp_path, "Roboflow COCO") / "valid/_annotations.coco.json"
    put(path, start + path.read_text() if start else "")
    (fault,) = check(tmp_path).faults
    assert str(path) in fault


@pytest.mark.parametrize("text", [f"nc: 3\r{LIST}", json.dumps({"nc": 3, "names": NAMES})])
def test_data_yaml_is_known_however_it_is_laid_out(text, tmp_path):
    put(write(tmp_path, "Roboflow YOLO") / "data.yaml", text)
    assert read(f"{tmp_path}:val") == DATA["val"]
