"""Annotations that parse, and are repaired or refused for what they say."""

import json
import math
import os

import numpy as np
import pytest
from helpers import write_json
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from longtail.check import check
from longtail.cli import main
from longtail.data.cache import load_store
from longtail.data.datasets import load_dataset
from longtail.data.images import ImageFile
from longtail.data.segmentation import is_one_polygon, parse_mask
from longtail.errors import UserError

WIDTH, HEIGHT = 400, 300
BOX, OUTLINE = [10, 10, 30, 20], [10, 10, 40, 10, 40, 30, 10, 30]


def coco(*objects, images=("a.png",), size=(WIDTH, HEIGHT)):
    stated = dict(zip(("width", "height"), size or (), strict=False))
    return {
        "images": [{"id": n, "file_name": name, **stated} for n, name in enumerate(images, 1)],
        "categories": [{"id": 1, "name": "bolt"}, {"id": 2, "name": "washer"}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": BOX, "area": 1} | fields for fields in objects
        ],
    }


@pytest.fixture
def load(tmp_path):
    return lambda *objects, **options: load_store(
        str(write_json(tmp_path / "data.json", coco(*objects, **options)))
    )


def scattered(count=60):
    rng = np.random.default_rng(0)
    sizes = rng.uniform(20, 90, (count, 2))
    return np.hstack([rng.uniform(0, [WIDTH, HEIGHT] - sizes), sizes]).tolist()


def outline(x, y, w, h):
    return [[x, y, x + w, y, x + w, y + h, x, y + h]]


@pytest.mark.parametrize(
    "mask",
    [OUTLINE, np.reshape(OUTLINE, (4, 2)).tolist(), np.reshape(OUTLINE, (1, 4, 2)).tolist()],
    ids=["flat", "points", "lists of points"],
)
def test_a_polygon_in_another_layout_is_the_same_mask(mask, load):
    assert load({"segmentation": mask}).mask(0) == [OUTLINE]


@given(
    st.lists(st.lists(st.floats(-99, 99) | st.sampled_from([7, "7", None]), max_size=8), max_size=2)
)
def test_the_quick_test_of_a_polygon_agrees_with_the_parser(mask):
    if is_one_polygon(text := json.dumps(mask).encode()):
        assert parse_mask(text) == mask
    assert is_one_polygon(json.dumps([OUTLINE], indent=1).encode())


@pytest.mark.parametrize("empty", ["[ ]", "[\n   ]", "[\n [\n ]\n ]", "{}", '""', "null"])
def test_an_empty_segmentation_is_no_repair(empty, tmp_path):
    text = json.dumps(coco({"segmentation": "EMPTY"})).replace('"EMPTY"', empty)
    (tmp_path / "data.json").write_text(text)
    store = load_store(tmp_path / "data.json")
    assert not store.has_masks and store.repairs == {}


def test_nan_and_infinity_cost_only_what_they_spoil(load):
    store = load(
        {"bbox": [math.inf, math.inf, -math.inf, -math.inf], "segmentation": []},
        {"bbox": [math.nan] * 4, "segmentation": [OUTLINE]},
        {"area": math.nan, "segmentation": [[math.nan, *OUTLINE[1:]]]},
    )
    assert store.boxes.tolist() == [BOX, BOX] and store.areas[1] == 600 and store.mask(1) is None
    assert store.repairs["boxes that are not finite, left out"] == 1


def test_a_label_of_the_whole_image_is_left_out(load):
    store = load({}, {"image_id": 2, "bbox": None}, images=("a.png", "b.png"))
    assert (len(store), len(store.boxes)) == (2, 1)
    assert store.repairs == {"labels with no box or mask, left out": 1}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"bbox": [40, 30, -30, -20]}, BOX),
        ({"bbox": [10, 30, 30, -20]}, BOX),
        ({"attributes": {"rotation": 90.0}}, [15, 5, 20, 30]),
        (
            {"bbox": [50, 50, 20, 20], "attributes": {"rotation": 315}},
            [60 - 200**0.5] * 2 + [800**0.5] * 2,
        ),
        ({"bbox": [-2, 280, 30, 23]}, [0, 280, 28, 20]),
    ],
)
def test_geometry_is_repaired_and_counted(fields, expected, load):
    store = load(fields)
    assert store.boxes[0] == pytest.approx(expected) and list(store.repairs.values()) == [1]


@given(st.tuples(*[st.floats(-500, 500)] * 4))
def test_any_box_ends_inside_its_image_or_is_refused(tmp_path_factory, box):
    path = write_json(tmp_path_factory.mktemp("box") / "data.json", coco({"bbox": box}))
    try:
        ((x, y, w, h),) = load_store(path).boxes
    except UserError as error:
        assert "a.png" in str(error)
    else:
        assert min(w, h) == 0 or (min(x, y) > -0.1 and x + w < WIDTH + 0.1 and y + h < HEIGHT + 0.1)


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda x, y, w, h: [x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT], "normalised"),
        (lambda x, y, w, h: [x / 4, y / 3, w / 4, h / 3], "percentages"),
        (lambda x, y, w, h: [x, y, x + w, y + h], "x1, y1, x2, y2"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "centre"),
        (lambda x, y, w, h: [x - w / 2, y - h / 2, w, h], "YOLO has the centre"),
        (lambda x, y, w, h: [y, x, h, w], "swapped"),
        (lambda x, y, w, h: [x + 500, y, w, h], "wholly outside"),
        (lambda x, y, w, h: [2 * x, 2 * y, 2 * w, 2 * h], "resized"),
    ],
)
def test_another_convention_is_refused_with_its_cause(convert, cause, load):
    with pytest.raises(UserError, match=rf"data\.json.*{cause}.*a\.png"):
        load(*({"bbox": convert(*box)} for box in scattered()))


def test_one_box_wholly_outside_is_a_fault(load):
    with pytest.raises(UserError, match=r"1 of 61 boxes lie wholly outside.*\[400, 5, 9, 9\]"):
        load(*({"bbox": box} for box in scattered()), {"bbox": [WIDTH, 5, 9, 9]})


def test_corners_that_fit_the_image_are_known_by_their_areas_or_masks(load):
    for evidence in ({"area": 600}, {"segmentation": [OUTLINE]}):
        with pytest.raises(UserError, match="x1, y1, x2, y2"):
            load({"bbox": [10, 10, 40, 30]} | evidence)


def test_boxes_may_disagree_with_a_few_of_their_masks_and_not_with_many(load):
    def objects(wrong):
        boxes = scattered()
        masks = [*boxes[::-1][:wrong], *boxes[wrong:]]
        return [{"bbox": b, "segmentation": outline(*m)} for b, m in zip(boxes, masks, strict=True)]

    assert load(*objects(3)).repairs == {}
    with pytest.raises(UserError, match="disagree with their own masks"):
        load(*objects(20))


def test_the_lvis_sample_passes_as_it_is(lvis100):
    store = load_store(lvis100 / "lvis_val_100.json")
    assert len(store.boxes) == 977 and store.repairs == {}


def test_boxes_are_checked_against_sizes_that_only_the_images_give(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    path = write_json(tmp_path / "data.json", coco({}, size=None))
    with pytest.raises(UserError, match="wholly outside"):
        load_dataset(str(path))
    assert "wholly outside" in check(path).faults[0]


def test_training_stops_on_senseless_boxes(shapes, fails, tmp_path):
    file = json.loads((shapes / "train.json").read_text())
    for annotation in file["annotations"]:
        annotation["bbox"] = [value / 128 for value in annotation["bbox"]]
    path = write_json(tmp_path / "train.json", file)
    assert "normalised" in fails(tmp_path / "run", {"DATASETS.TRAIN": path})


def test_one_image_under_two_ids_is_one_image(load):
    other = {"image_id": 2, "bbox": [50, 50, 9, 9]}
    store = load({}, other, {"image_id": 2}, images=("x/a.png", ".\\x\\a.png"))
    assert len(store) == 1 and store.boxes.tolist() == [BOX, other["bbox"]]


def test_an_image_that_is_repeated_with_other_labels_stays_repeated(load):
    assert len(load({}, {"image_id": 2, "category_id": 2}, images=("a.png", "a.png"))) == 2


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (coco() | {"annotations": [{"image_id": 1, "segments_info": []}]}, "panoptic.*instances"),
        ({"images": [], "annotations": [{"caption": "A bolt."}]}, "captions"),
        ([{"image_id": 1, "score": 0.5}], "detections"),
        ([{"annotations": [{"result": [{"from_name": "label"}]}]}], "Label Studio.*Export COCO"),
    ],
)
def test_another_kind_of_json_is_called_what_it_is(content, kind, tmp_path):
    with pytest.raises(UserError, match=kind):
        load_store(write_json(tmp_path / "data.json", content))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("a.png", "part0/a.png"),
        ("D:\\old\\day 1\\a.png", "photos/day 1/a.png"),
        ("A.PNG", "a.png"),
        ("https://host.example/my%20a.png?token=x/y", "images/my a.png"),
        ("/data/local-files/?d=set/a.png", "a.png"),
        ("/data/upload/3/0a1b2c3d-my_a.png", "my a.png"),
        ("cafe\u0301.png", "caf\xe9.png"),
        ("a.jpg", "a.png"),
        ("a", "a.png"),
    ],
)
def test_a_name_that_fits_one_file_finds_it(name, file, tmp_path, monkeypatch):
    for relative in (file, "part1/b.png"):
        (tmp_path / relative).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / relative).touch()
    path = write_json(tmp_path / "data.json", coco({}, images=(name, "b.png")))
    monkeypatch.chdir(tmp_path)
    paths = [os.path.abspath(image.decode()) for image in load_dataset(path.name).paths]
    assert paths == [str(tmp_path / file), str(tmp_path / "part1/b.png")]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a.png"], r"could be .*x/a\.png or .*y/a\.png"), (["x/a.png", "x/b.png"], r"x/b\.png")],
    ids=["two files fit", "a namesake in another folder"],
)
def test_a_name_is_never_guessed(names, message, tmp_path):
    for relative in ("x/a.png", "y/a.png", "y/b.png"):
        (tmp_path / relative).parent.mkdir(exist_ok=True)
        (tmp_path / relative).touch()
    with pytest.raises(UserError, match=message):
        load_dataset(str(write_json(tmp_path / "data.json", coco({}, images=names))))


@pytest.mark.parametrize(
    ("name", "dtype", "background", "warm"),
    [
        ("a.png", np.uint16, 7400, 7600),
        ("a.tif", np.uint16, 90, 4000),
        ("a.tif", np.float32, 20, 37),
    ],
)
def test_objects_stay_visible_in_a_narrow_range(name, dtype, background, warm, tmp_path):
    pixels = np.full((80, 100), background, dtype)
    pixels[10:30, 10:40], pixels[70, 70] = warm, 65535
    Image.fromarray(pixels).save(tmp_path / name)
    image = ImageFile.open(str(tmp_path / name)).pixels()
    assert image.dtype == np.uint8 and (image[20, 20] == 255).all() and (image[50, 50] == 0).all()


@pytest.mark.parametrize(("size", "is_named"), [((64, 64), True), ((48, 64), False)])
def test_check_names_a_quarter_turn_that_a_square_hides(size, is_named, tmp_path, capsys):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", size[::-1]).save(tmp_path / "turned.jpg", exif=exif)
    file = coco({}, images=["turned.jpg"], size=size)
    main(["check", str(write_json(tmp_path / "data.json", file))])
    assert ("turned.jpg" in capsys.readouterr().out) == is_named
