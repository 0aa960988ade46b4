"""Reading pictures, finding object-centric ones, and stitching them."""

import shutil

import numpy as np
import pytest
from detectron2.data.transforms import ResizeShortestEdge
from helpers import read_json, write_json
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from longtail.cli import main
from longtail.data import images
from longtail.data.datasets import load_dataset
from longtail.data.images import BrokenImage, ImageFile, fit
from longtail.data.object_centric import find_object_centric, match_folders
from longtail.errors import UserError
from longtail.mosaicos.mosaic import Mosaic
from longtail.mosaicos.tiles import Tile, fixed_boxes
from longtail.structures.classes import Category

RGB = np.zeros((32, 48, 3), np.uint8)
RGB[:16, :24] = 200, 100, 50


def read(path, stated=None):
    return ImageFile.open(str(path), stated).pixels()[..., ::-1].astype(int)


@pytest.mark.parametrize(
    ("mode", "kind", "name"),
    [
        ("CMYK", "JPEG", "a.jpg"),
        ("RGB", "PNG", "b.jpg"),
        ("RGBA", "PNG", "c.PNG"),
        ("L", "JPEG", "é.JPG"),
        ("P", "PNG", "d.png"),
    ],
)
def test_modes_and_misnamed_files(mode, kind, name, tmp_path):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / name, kind, quality=100)
    assert np.abs(read(tmp_path / name) - np.asarray(image.convert("RGB"))).mean() < 2


def test_sixteen_bits_are_rescaled(tmp_path):
    Image.fromarray(RGB[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert (read(tmp_path / "deep.png") == RGB[..., :1]).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_unless_the_stated_size_rules_it_out(
    orientation, turns, suffix, tmp_path
):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[274] = orientation
    Image.fromarray(RGB).save(path, exif=exif, quality=100)
    assert np.abs(read(path) - np.rot90(RGB, turns)).mean() < 3
    expected = np.rot90(RGB, 2) if turns == 2 else RGB
    assert np.abs(read(path, (32, 48)) - expected).mean() < 3
    with pytest.raises(BrokenImage, match="annotations say 9×9"):
        read(path, (9, 9))


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@given(share=st.floats(0, 0.95))
def test_a_picture_cut_short_is_named(share, suffix, tmp_path_factory):
    path = tmp_path_factory.mktemp("cut") / f"cut.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(BrokenImage, match=f"cut.{suffix}"):
        read(path)


def test_check_names_a_picture_whose_turn_its_size_cannot_confirm(tmp_path, capsys):
    exif = Image.Exif()
    exif[274] = 3
    Image.fromarray(RGB).save(tmp_path / "upside.jpg", exif=exif)
    file = {
        "images": [{"id": 1, "file_name": "upside.jpg", "height": 32, "width": 48}],
        "categories": [{"id": 1, "name": "patch"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [24, 16, 24, 16]}],
    }
    main(["check", str(write_json(tmp_path / "file.json", file))])
    assert "upside.jpg" in capsys.readouterr().out


def test_a_turned_tiff(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "turned.tif", tiffinfo={274: 6})
    assert (read(tmp_path / "turned.tif") == np.rot90(RGB, -1)).all()


def test_too_many_pixels_are_refused_before_decoding(tmp_path, monkeypatch):
    Image.new("1", (14_000, 13_000)).save(tmp_path / "huge.png")
    monkeypatch.delattr(images.cv2, "imdecode")
    with pytest.raises(BrokenImage, match="170,000,000 pixels"):
        read(tmp_path / "huge.png")


def test_decoding_small_gives_the_same_picture(tmp_path):
    Image.fromarray(RGB).resize((480, 320)).save(tmp_path / "large.jpg", quality=100)
    small = ImageFile.open(str(tmp_path / "large.jpg")).pixels((32, 48))
    assert np.abs(small[..., ::-1] - RGB.astype(int)).mean() < 2


@given(st.integers(20, 2000), st.integers(20, 2000), st.sampled_from([64, 640, 800]))
def test_sizes_are_detectron2s(height, width, side):
    expected = ResizeShortestEdge.get_output_shape(height, width, side, 1333)
    assert tuple(fit(np.array([height, width]), side, 1333)) == expected


CATEGORIES = [
    Category(1, "dog", synset="dog.n.01", synonyms=["dog"]),
    Category(
        2, "mouse_(computer_equipment)", synset="mouse.n.04", synonyms=["computer_mouse", "pointer"]
    ),
    Category(3, "hot dog", synonyms=["pointer"]),
    Category(4, "zebra"),
    Category(5, "crane"),
]


@pytest.mark.parametrize(
    ("folder", "label"),
    [
        ("Dog", 0),
        ("dog.n.01", 0),
        ("n02084071", 0),
        ("n03793489", 1),
        ("Computer Mouse", 1),
        ("HOT_DOG", 2),
        ("n02391049", 3),
        ("n02330245", None),
        ("pointer", None),
        ("cat", None),
        ("n99999999", None),
    ],
)
def test_folders_match_by_name_synonym_synset_or_id(folder, label):
    assert match_folders([folder], CATEGORIES).get(folder) == label


def test_an_ambiguous_word_is_not_guessed():
    assert match_folders(["n02012849", "n03126707"], CATEGORIES) == {}  # the bird and the machine


def test_two_trees_together_with_stray_files(tmp_path):
    for name in (
        "a/n02084071/1.JPEG",
        "a/n02084071/.DS_Store",
        "a/.DS_Store",
        "a/other/1.jpg",
        "b/dog/more/2.png",
        "b/dog/._2.png",
        "b/Zebra/crop_3.jpg",
        "b/Zebra/notes.txt",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = find_object_centric([tmp_path / "a", tmp_path / "b"], CATEGORIES)
    assert found.labels.tolist() == [0, 0, 3] and found.unmatched == ["other"]
    assert "3 classes have none: mouse_(computer_equipment), hot dog, crane" in found.coverage(
        [c.name for c in CATEGORIES]
    )
    assert find_object_centric([tmp_path / "b"], CATEGORIES, ["crop_*"]).labels.tolist() == [0]
    with pytest.raises(UserError, match="named after a class"):
        find_object_centric([tmp_path], CATEGORIES)


def test_the_six_fixed_boxes():
    expected = [
        (0, 0, 1, 1),
        (0.1, 0.1, 0.9, 0.9),
        (0, 0, 0.8, 0.8),
        (0.2, 0, 1, 0.8),
        (0, 0.2, 0.8, 1),
        (0.2, 0.2, 1, 1),
    ]
    np.testing.assert_allclose(fixed_boxes("fixed", 0.8), expected)
    assert fixed_boxes("whole", 0.8).tolist() == [[0, 0, 1, 1]]


class Flat:
    """Stands in for a picture of one grey."""

    def __init__(self, size, grey):
        self.size, self.grey = size, grey

    def pixels(self, size):
        return np.full((*size, 3), self.grey, np.uint8)


@given(st.integers(1, 3), st.integers(1, 3), st.data())
def test_tiles_fill_the_mosaic_unstretched_under_their_boxes(rows, columns, data):
    sizes = [
        data.draw(st.tuples(st.integers(100, 300), st.integers(100, 300)))
        for _ in range(rows * columns)
    ]
    tiles = [
        Tile(Flat(size, n + 1), fixed_boxes("whole", 1), np.array([n]))
        for n, size in enumerate(sizes)
    ]
    mosaic = Mosaic(tiles, columns)
    image, boxes, classes = mosaic.draw(*np.rint(mosaic.size).astype(int))
    assert image.all() and classes.tolist() == list(range(len(sizes)))
    for n, ((x1, y1, x2, y2), (height, width)) in enumerate(
        zip(boxes.astype(int), sizes, strict=True)
    ):
        assert (image[y1:y2, x1:x2] == n + 1).all() and (image == n + 1).sum() == 3 * (y2 - y1) * (
            x2 - x1
        )
        assert abs((x2 - x1) - (y2 - y1) * width / height) < 5 and y2 - y1 <= height + 1


def test_the_mosaic_command_writes_a_dataset(shapes, tmp_path, capsys):
    source = shutil.copytree(shapes / "object_centric", tmp_path / "pictures")
    (source / "red disc" / "0.jpg").write_bytes(b"")
    arguments = [
        "mosaic",
        str(source),
        "--output",
        str(tmp_path / "out"),
        "--classes",
        str(shapes / "train.json"),
    ]
    main([*arguments, "--grid", "1", "3", "--same-class"])
    dataset = load_dataset(str(tmp_path / "out" / "annotations.json"))
    assert (
        len(dataset) == 12
        and (tmp_path / "out" / "preview.jpg").exists()
        and "0.jpg" in capsys.readouterr().err
    )
    for image in range(12):
        assert dataset.open(image).size[1] > 2 * dataset.sizes[image, 0]
        labels = dataset.store.category[dataset.store.objects(image)]
        assert len(labels) == 18 and len(set(labels)) == 1
    assert (
        read_json(tmp_path / "out" / "annotations.json")["categories"]
        == read_json(shapes / "train.json")["categories"]
    )
    main(arguments)  # its own earlier output is replaced
    assert len(load_dataset(str(tmp_path / "out" / "annotations.json"))) == 9
