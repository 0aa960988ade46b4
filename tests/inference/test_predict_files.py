"""Which files `longtail predict` reads, writes and leaves alone."""

import shutil

import cv2
import hotcoco
import numpy as np
import pytest
from helpers import read_json
from PIL import Image

from longtail.cli import main


@pytest.fixture
def predict(smoke_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: main(["predict", str(smoke_run), *arguments])


@pytest.fixture
def photos(shapes, tmp_path):
    def make(*names):
        for number, name in enumerate(names, 1):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(shapes / f"images/val_{number:05d}.jpg", tmp_path / name)

    return make


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file())


def predicted(folder):
    return sorted(image["file_name"] for image in read_json(folder / "predictions.json")["images"])


def test_photographs_in_the_output_folder_are_predicted_and_kept(predict, photos, tmp_path, capsys):
    photos("pictures/a.jpg", "more/b.jpg")
    before = (tmp_path / "pictures/a.jpg").read_bytes()
    for _ in range(2):  # the second time, beside its own drawings
        predict(".", "--output", ".")
        assert predicted(tmp_path) == ["more/b.jpg", "pictures/a.jpg"]
    with pytest.raises(SystemExit):
        predict("pictures/a.jpg", "--output", ".")
    assert "pictures/a.jpg is an input" in capsys.readouterr().err
    assert (tmp_path / "pictures/a.jpg").read_bytes() == before


def test_each_image_has_its_own_drawing_and_old_ones_go(predict, photos, tmp_path):
    photos("in/y.png", "in/y.png.jpg", "in/Y.png", "in/deep/z.jpg")
    predict("in", "--output", "out")
    drawings = tmp_path / "out/pictures"
    assert listing(drawings) == ["Y.png.2.jpg", "deep/z.jpg", "y.png.3.jpg", "y.png.jpg"]
    (drawings / "y.png.3.jpg").write_text("mine now")
    predict("in/Y.png", "--output", "out")
    assert listing(drawings) == ["Y.png.jpg", "y.png.3.jpg"] and not (drawings / "deep").exists()
    predict("in/Y.png", "--output", "out", "--no-pictures")
    assert listing(tmp_path / "out") == ["pictures/y.png.3.jpg", "predictions.json"]


@pytest.mark.parametrize("threshold", ["0", "2"])
def test_output_with_no_manifest_is_known_by_its_content(threshold, predict, photos, tmp_path):
    photos("in/a.jpg", "in/b.jpg", "in/c.jpg")
    predict("in", "--output", "out", "--threshold", threshold)
    (tmp_path / "out/.longtail-predict").unlink()
    cv2.imwrite("out/pictures/c.jpg", np.full_like(cv2.imread("out/pictures/c.jpg"), 90))
    predict("in/a.jpg", "--output", "out")
    assert listing(tmp_path / "out/pictures") == ["a.jpg", "c.jpg"]


def test_a_huge_image_is_decoded_once_and_its_masks_are_drawn_small(predict, monkeypatch, tmp_path):
    Image.new("RGB", (4000, 3000), "olive").save("huge.jpg")
    decodes, masks = [], []
    imdecode, decode = cv2.imdecode, hotcoco.mask.decode
    monkeypatch.setattr(cv2, "imdecode", lambda *a: decodes.append(1) or imdecode(*a))
    monkeypatch.setattr("hotcoco.mask.decode", lambda rle: masks.append(rle["size"]) or decode(rle))
    predict("huge.jpg", "--output", "out", "--threshold", "0")
    assert len(decodes) == 1 and masks and np.max(masks) <= 1600
    record = read_json(tmp_path / "out/predictions.json")["annotations"][0]
    assert record["segmentation"]["size"] == [3000, 4000]


def test_corrected_yolo_labels_are_never_lost(predict, photos, tmp_path, capsys):
    photos("in/a.jpg", "in/a.png", "b.jpg")
    predict("in", "--output", "out", "--yolo", "--no-pictures")
    dataset = listing(tmp_path / "out/yolo")
    assert dataset[2:] == ["images/a.2.png", "images/a.jpg", "labels/a.2.txt", "labels/a.txt"]
    (tmp_path / "out/yolo/labels/a.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(SystemExit):
        predict("b.jpg", "--output", "out", "--yolo")
    assert "a.txt has changed" in capsys.readouterr().err
    predict("b.jpg", "--output", "out")
    assert listing(tmp_path / "out/yolo") == dataset
