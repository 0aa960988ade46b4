"""One dataset, saved in every format and in the layouts that annotation tools write."""

import base64
import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import SHARED_DATA
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from longtail.check import check
from longtail.cli import main
from longtail.data import cache
from longtail.data.cache import load_store
from longtail.data.datasets import load_dataset
from longtail.data.formats import (
    DATASET_FORMAT_REGISTRY,
    Records,
    Split,
    find_splits,
    is_dataset,
    split_name,
)
from longtail.data.images import image_size
from longtail.data.segmentation import measure
from longtail.errors import UserError

WIDTH, HEIGHT = 80, 50
NAMES = ["no", "hot dog", "écrou"]
# Each image's objects, as a class's number and the box's corners.
DATA = {
    "train": {"a": [(0, 4, 5, 30, 25), (2, 40, 10, 80, 50)], "b.1": [(1, 0, 0, 20, 40)], "c": []},
    "val": {"d": [(1, 8, 6, 48, 36), (0, 50, 20, 70, 30)], "e": [(2, 10, 10, 30, 30)]},
}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def png(pixels=None):
    file = io.BytesIO()
    Image.fromarray(np.zeros((HEIGHT, WIDTH), np.uint8) if pixels is None else pixels).save(
        file, "PNG"
    )
    return file.getvalue()


def yolo_text(name, objects):
    boxes = [(c, (a + x) / 2, (b + y) / 2, x - a, y - b) for c, a, b, x, y in objects]
    lines = [f"{c} {x / WIDTH} {y / HEIGHT} {w / WIDTH} {h / HEIGHT}" for c, x, y, w, h in boxes]
    return "\n".join(lines)


def yolo_polygon_text(name, objects):
    corners = [(c, a / WIDTH, b / HEIGHT, x / WIDTH, y / HEIGHT) for c, a, b, x, y in objects]
    return "".join(f"{c} {a} {b} {x} {b} {x} {y} {a} {y}\r\n" for c, a, b, x, y in corners)


def voc_text(name, objects, extra=""):
    boxes = "".join(
        f"<object><name>{NAMES[c]}</name>{extra}<bndbox><xmin>{a}</xmin><ymin>{b}</ymin>"
        f"<xmax>{x}</xmax><ymax>{y}</ymax></bndbox></object>"
        for c, a, b, x, y in objects
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation><filename>stale.jpg</filename>{size}{boxes}</annotation>"


def labelme_file(name, shapes):
    size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    return json.dumps({"shapes": shapes, "imagePath": f"..\\{name}.png", "imageData": None} | size)


def labelme_text(name, objects):
    shapes = [
        {"label": NAMES[c], "points": [[x, b], [a, y]], "shape_type": "rectangle", "group_id": None}
        for c, a, b, x, y in objects
    ]
    return labelme_file(name, shapes)


def labelme_xml_text(name, objects):
    shapes = "".join(
        f"<object><name>{NAMES[c]}</name><deleted>0</deleted><type>bounding_box</type><polygon>"
        f"<pt><x>{a}</x><y>{b}</y></pt><pt><x>{x}</x><y>{y}</y></pt></polygon></object>"
        for c, a, b, x, y in objects
    )
    size = f"<imagesize><nrows>{HEIGHT}</nrows><ncols>{WIDTH}</ncols></imagesize>"
    return f"<annotation><filename>{name}.png</filename>{size}{shapes}</annotation>"


def coco_text(images):
    size = {"height": HEIGHT, "width": WIDTH}
    return json.dumps(
        {
            "images": [
                {"id": n, "file_name": f"{name}.png"} | size for n, name in enumerate(images)
            ],
            "categories": [{"id": n + 1, "name": name} for n, name in enumerate(NAMES)],
            "annotations": [
                {"image_id": n, "category_id": c + 1, "bbox": [a, b, x - a, y - b]}
                for n, objects in enumerate(images.values())
                for c, a, b, x, y in objects
            ],
        }
    )


def lines(pattern, split):
    return lambda data: "".join(pattern.format(name) + "\n" for name in data[split])


LIST = f"names: [{', '.join(NAMES)}]\n"
MAPPING = "names:\n" + "".join(f"  {n}: {name}\n" for n, name in enumerate(NAMES))
CLASSES = "\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n"
# The folder of the images, the label files, what writes them, and other files.
LAYOUTS = {
    "Ultralytics": (
        "images/{split}",
        "labels/{split}/{name}.txt",
        yolo_text,
        {"my.yaml": f"path: ../my\ntrain: images/train\nval: images/val\ntest:\n{MAPPING}"},
    ),
    "Ultralytics, from another machine": (
        "images/{split}",
        "labels/{split}/{name}.txt",
        yolo_polygon_text,
        {"data.yaml": f"train: [C:\\my\\images\\train]\nval: /content/my/images/val/\n{LIST}"},
    ),
    "Roboflow YOLO": (
        "{long}/images",
        "{long}/labels/{name}.txt",
        yolo_text,
        {"data.yaml": f"train: ../train/images\nval: ../valid/images\n{LIST}", "README.txt": "Hi"},
    ),
    "Roboflow Darknet": (
        "{long}",
        "{long}/{name}.txt",
        yolo_text,
        {"train/_darknet.labels": CLASSES, "valid/_darknet.labels": CLASSES},
    ),
    "CVAT YOLO": (
        "obj_{long}_data",
        "obj_{long}_data/{name}.txt",
        yolo_text,
        {
            "obj.names": CLASSES,
            "train.txt": lines("data/obj_train_data/{}.png", "train"),
            "valid.txt": lines("data/obj_valid_data/{}.png", "val"),
        },
    ),
    "YOLO with lists of images": (
        "images",
        "labels/{name}.txt",
        yolo_text,
        {
            "data.yaml": f"path: .\ntrain: Train.txt\nValidation: lists/b.txt\n{MAPPING}",
            "Train.txt": lines("./images/{}.png", "train"),
            "lists/b.txt": lines("data/images/{}.png", "val"),
        },
    ),
    "labelImg YOLO": (
        "photos/{split}",
        "yolo/{split}/{name}.txt",
        yolo_text,
        {"yolo/train/classes.txt": CLASSES, "yolo/val/classes.txt": CLASSES},
    ),
    "Label Studio YOLO": (
        "{split}/images",
        "{split}/labels/{name}.txt",
        yolo_text,
        {"classes.txt": CLASSES, "notes.json": '{"categories": [], "info": {}}'},
    ),
    "VOC and CVAT": (
        "VOC/JPEGImages",
        "VOC/Annotations/{name}.xml",
        voc_text,
        {
            "VOC/ImageSets/Main/train.txt": lines("{}", "train"),
            "VOC/ImageSets/Main/val.txt": lines("{}", "val"),
            "VOC/ImageSets/Main/trainval.txt": lines("{}", "val"),
            "VOC/ImageSets/Main/no_test.txt": lines("{} -1", "val"),
            "VOC/SegmentationClass/a.png": "",
        },
    ),
    "Roboflow and labelImg VOC": (
        "{long}",
        "{long}/{name}.xml",
        voc_text,
        {"classes.txt": CLASSES},
    ),
    "LabelMe": ("{split}", "{split}/{name}.json", labelme_text, {}),
    "CVAT LabelMe": ("{split}", "{split}/{name}.xml", labelme_xml_text, {}),
    "Roboflow COCO": ("{long}", "{long}/_annotations.coco.json", coco_text, {}),
    "CVAT COCO": ("images/{long}", "annotations/instances_{long}.json", coco_text, {}),
    "COCO": (
        "{split}2017",
        "annotations/instances_{split}2017.json",
        coco_text,
        {"annotations/captions_val2017.json": '{"images": [], "annotations": []}'},
    ),
}


def write(folder, layout, data=DATA):
    images, labels, text, others = LAYOUTS[layout]
    for split, own in data.items():
        words = {"split": split, "long": split.replace("val", "valid")}
        for name, objects in own.items():
            put(folder / images.format(**words) / f"{name}.png", png())
            content = text(own) if text is coco_text else text(name, objects)
            put(folder / labels.format(name=name, **words), content)
    for name, content in others.items():
        put(folder / name, content(data) if callable(content) else content)
    return folder


def read(name, image_root=""):
    """The dataset in the form of one of DATA's splits."""
    dataset = load_dataset(str(name), str(image_root))
    store, found = dataset.store, {}
    assert dataset.sizes.tolist() == [[HEIGHT, WIDTH]] * len(dataset)
    for image, path in enumerate(dataset.paths):
        objects, boxes = store.labelled(image, store.category)
        labels = [NAMES.index(store.categories[n].name) for n in store.category[objects]]
        found[Path(os.fsdecode(path)).stem] = [
            (label, *box) for label, box in zip(labels, boxes.round(2).tolist(), strict=True)
        ]
    return found


def zipped(folder):
    return Path(shutil.make_archive(str(folder), "zip", folder.parent, folder.name))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_splits_and_boxes(layout, tmp_path):
    folder = write(tmp_path / "my test", layout)
    for path in (folder, zipped(folder)):
        assert is_dataset(path)
        assert {split.name: read(f"{path}:{split.name}") for split in find_splits(path)} == DATA
    findings = check(folder)
    assert not findings.faults and not findings.notes
    assert set(findings.repaired) <= {f"{s}: missing or zero areas, measured" for s in DATA}


ONE_OF_EACH = [
    "Roboflow YOLO",
    "Ultralytics, from another machine",
    "VOC and CVAT",
    "LabelMe",
    "COCO",
]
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


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 0.5 0.5 0.1 0.1", "class 3 is not among the 3"),
        ("0 40 25 10 10", "40 is not a fraction"),
        ("0 0,5 0,5 0,1 0,1", "numbers between spaces"),
        ("0 0.5 0.5", "x, y, width, height"),
    ],
)
def test_a_bad_yolo_line_is_named(line, message, tmp_path):
    put(write(tmp_path, "Roboflow YOLO") / "train/labels/c.txt", f"\n{line}\n")
    with pytest.raises(UserError, match=rf"c\.txt, line 2: .*{message}"):
        load_store(f"{tmp_path}:train")


def test_yolo_counts_unpaired_files_and_ignores_scores_and_keypoints(tmp_path):
    folder = write(tmp_path, "Roboflow YOLO")
    (folder / "train/labels/c.txt").unlink()
    put(folder / "train/labels/d.txt", "0 0.5 0.5 0.1 0.1")  # valid/images/d.png is not its image
    put(folder / "train/labels/b.1.txt", "1.0\t0.125 0.4 0.25 0.8 0.93 \n")
    assert read(f"{folder}:train") == DATA["train"]
    assert list(load_store(f"{folder}:train").repairs.values()) == [1, 1]
    put(folder / "data.yaml", f"kpt_shape: [1, 3]\n{LIST}")
    put(folder / "train/labels/b.1.txt", "1 0.125 0.4 0.25 0.8 0.1 0.1 2\n")
    assert read(f"{folder}:train") == DATA["train"]


def test_yolo_labels_take_images_from_elsewhere_as_a_viewer_shows_them(tmp_path):
    folder, images = write(tmp_path / "labels only", "CVAT YOLO"), tmp_path / "elsewhere"
    images.mkdir()
    exif = Image.Exif()
    exif[274] = 6
    for path in folder.glob("*/*.png"):
        Image.new("L", (HEIGHT, WIDTH)).save(images / f"{path.stem}.jpg", exif=exif)
        path.unlink()
    with pytest.raises(UserError, match=r"no image.*IMAGE_ROOT"):
        load_store(f"{folder}:val")
    assert read(f"{folder}:val", images) == DATA["val"]


@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"comment": b"\xff\xc0" * 9}, {"icc_profile": bytes(9000)}],
)
def test_a_jpegs_size_is_read_from_its_header(options, tmp_path):
    Image.new("RGB", (300, 20)).save(tmp_path / "a.jpg", **options)
    assert image_size(str(tmp_path / "a.jpg")) == (20, 300)


def test_check_names_a_damaged_image_of_a_yolo_dataset(tmp_path):
    put(write(tmp_path, "Roboflow YOLO") / "valid/images/d.png", "")
    (fault,) = check(tmp_path).faults
    assert "d.png" in fault


def test_voc_has_the_same_repairs_and_checks_as_coco(tmp_path):
    turned = (
        "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    )
    store = load_store(put(tmp_path / "a.xml", voc_text("a", [(0, 40, 30, 10, 20)], turned)))
    assert store.boxes.tolist() == [[20, 10, 10, 30]] and len(store.repairs) == 2
    with pytest.raises(UserError, match="normalised"):
        load_store(put(tmp_path / "a.xml", voc_text("a", [(0, 0.1, 0.1, 0.5, 0.5)])))


def test_difficult_voc_objects_are_ignored(tmp_path):
    put(tmp_path / "a.xml", voc_text("a", [(0, 1, 1, 9, 9)], "<difficult>1</difficult>"))
    put(tmp_path / "b.xml", voc_text("b", [(0, 1, 1, 9, 9)]))
    assert load_store(tmp_path).crowd.tolist() == [True, False]


def test_labelme_shapes_become_masks(tmp_path):
    patch = base64.b64encode(png(np.ones((5, 10), np.uint8))).decode()
    shapes = [
        {"label": "two parts", "points": [[0, 0], [10, 0], [0, 10]], "group_id": 0},
        {"label": "disc", "points": [[40, 20], [46, 28]], "shape_type": "circle"},
        {"label": "two parts", "points": [[20, 0], [30, 0], [30, 10]], "group_id": 0},
        {"label": "paint", "points": [[60, 30], [69, 34]], "shape_type": "mask", "mask": patch},
        {"label": "tip", "points": [[1, 1]], "shape_type": "point"},
    ]
    store = load_store(put(tmp_path / "a.json", labelme_file("a", shapes)))
    expected = [[0, 0, 30, 10], [30, 10, 20, 20], [60, 30, 10, 5]]
    assert np.allclose(store.boxes, expected)
    assert np.allclose([measure(store.mask(n))[0] for n in range(3)], expected)
    assert store.areas == pytest.approx([100, 100 * np.pi, 50], rel=0.01)
    assert store.repairs == {"points and lines, left out": 1}


def test_xml_cannot_expand(tmp_path):
    text = '<!DOCTYPE a [<!ENTITY x "xxxxxxxx">]>' + voc_text("a", [(0, 1, 1, 9, 9)], "&x;")
    with pytest.raises(UserError, match=r"a\.xml.*entities"):
        load_store(put(tmp_path / "a.xml", text))
    with pytest.raises(UserError, match=r"a\.xml.*limit"):
        load_store(put(tmp_path / "a.xml", voc_text("a", []) + " " * 2**24))


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("../out.txt", 1, "outside"), ("a\\..\\..\\out.txt", 1, "outside"), ("big", 2**21, "limit")],
)
def test_a_zip_cannot_escape_or_expand(name, size, message, tmp_path, monkeypatch):
    monkeypatch.setattr("longtail.data.formats.archive.ALWAYS_ALLOWED_BYTES", 2**20)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(UserError, match=rf"a\.zip.*{message}"):
        load_store(tmp_path / "a.zip")
    assert os.listdir(tmp_path) == ["a.zip"]


def test_a_zip_cut_short_is_named(tmp_path):
    path = zipped(write(tmp_path / "my", "LabelMe"))
    os.truncate(path, 500)
    with pytest.raises(UserError, match=r"Cannot unpack .*my\.zip"):
        find_splits(path)


@pytest.mark.parametrize("layout", ["Roboflow YOLO", "VOC and CVAT"])
def test_label_files_are_cached_until_one_is_edited(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MANY_FILES", 0)
    name = f"{write(tmp_path, layout)}:val"
    assert read(name) == DATA["val"] and read(f"{tmp_path}:train") == DATA["train"]
    with monkeypatch.context() as patch:
        patch.delattr(cache, "build_store")
        assert read(name) == DATA["val"]
    _, labels, text, _ = LAYOUTS[layout]
    put(tmp_path / labels.format(long="valid", name="e"), text("e", [(2, 20, 10, 40, 30)]))
    assert read(name)["e"] == [(2, 20, 10, 40, 30)]


def test_an_outside_file_adds_a_format(tmp_path, request):
    request.addfinalizer(lambda: DATASET_FORMAT_REGISTRY.pop("rows"))

    def read_rows(path):
        records = Records()
        for row in Path(path).read_text().splitlines():
            image, name, *corners = row.split(",")
            records.add_image(image)
            records.add_object(name, [float(value) for value in corners])
        return records.file()

    @DATASET_FORMAT_REGISTRY.register()
    def rows(listing):
        return [
            Split(Path(path).stem, path, [path], lambda p=path: read_rows(p), [Path(listing.root)])
            for path in listing.files(".csv")
        ]

    put(tmp_path / "photos/e.png", png())
    put(tmp_path / "val.csv", "e.png,écrou,10,10,30,30\ne.png,no,70,10,82,30")
    assert read(tmp_path) == {"e": [(2, 10, 10, 30, 30), (0, 70, 10, 80, 30)]}


@pytest.mark.skipif(not (SHARED_DATA / "aquarium").is_dir(), reason="Aquarium is not here")
def test_aquarium_as_it_stands():
    stores = [
        load_store(f"{SHARED_DATA / 'aquarium'}:{split}") for split in ("train", "val", "test")
    ]
    assert [len(store) for store in stores] == [448, 127, 63]
    assert sum(len(store.boxes) for store in stores) == 4817
