"""What is particular to each format, to archives and to their cache."""

import base64
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import SHARED_DATA
from dataset_layouts import (
    DATA,
    HEIGHT,
    LAYOUTS,
    LIST,
    WIDTH,
    labelme_file,
    png,
    put,
    read,
    voc_text,
    write,
    zipped,
)
from PIL import Image

from longtail.check import check
from longtail.data import cache
from longtail.data.cache import load_store
from longtail.data.formats import (
    DATASET_FORMAT_REGISTRY,
    Records,
    Split,
    find_splits,
)
from longtail.data.images import image_size
from longtail.data.segmentation import measure
from longtail.errors import UserError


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
