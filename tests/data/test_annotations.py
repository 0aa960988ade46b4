"""Annotation files as they are really saved, and the store that they become."""

import copy
import json
import os
import pickle

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import (
    load_coco_json,
    register_coco_instances,
    register_lvis_instances,
)
from helpers import read_json, run_smoke, write_json
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from longtail import ops
from longtail.data import cache
from longtail.data.cache import load_store
from longtail.data.datasets import count_classes, load_dataset, object_labels
from longtail.data.mapper import SceneFile
from longtail.data.transforms import flipped
from longtail.errors import UserError

SQUARE = [[2, 3, 12, 3, 12, 9, 2, 9]]
CLEAN = {
    "images": [{"id": n, "file_name": f"{n}.jpg", "height": 20, "width": 30} for n in (1, 2, 3)],
    "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    "annotations": [
        {
            "id": n,
            "image_id": image,
            "category_id": category,
            "bbox": [2, 3, 10, 6],
            "area": 60,
            "iscrowd": 0,
            "segmentation": SQUARE,
        }
        for n, (image, category) in enumerate([(2, 1), (1, 2), (2, 2)], 1)
    ],
}


def meaning(store):
    """All that training and scoring take from a store."""
    names = [category.name for category in store.categories]
    columns = (store.object_images, store.boxes, store.areas, store.crowd, store.sizes)
    return names, [names[n] for n in store.category], [column.tolist() for column in columns]


def each(part, **fields):
    def change(file):
        for record in file[part]:
            record.update({k: v(record) if callable(v) else v for k, v in fields.items()})

    return change


def without(part, *keys):
    return lambda file: [record.pop(key, None) for record in file[part] for key in keys]


def renumber(file, convert):
    for part, keys in (
        ("images", ["id"]),
        ("categories", ["id"]),
        ("annotations", ["image_id", "category_id"]),
    ):
        each(part, **{key: lambda record, key=key: convert(record[key]) for key in keys})(file)


def as_rle(record):
    rle = coco_mask.merge(coco_mask.frPyObjects(SQUARE, 20, 30))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


EXPORTS = {
    "ids from 0": lambda file: renumber(file, lambda n: n - 1),
    "ids as words": lambda file: renumber(file, lambda n: f"id-{n}"),
    "ids in quotes on one side": each(
        "annotations",
        image_id=lambda a: str(a["image_id"]),
        category_id=lambda a: str(a["category_id"]),
    ),
    "repeated annotation ids": each("annotations", id=0),
    "an image listed twice": lambda file: file["images"].append(file["images"][0]),
    "missing fields": without("annotations", "id", "area", "iscrowd"),
    "null fields": each("annotations", area=None, iscrowd=None),
    "zero areas": each("annotations", area=0),
    "no boxes": without("annotations", "bbox"),
    "numbers in quotes": each("images", height="20", width=30.0),
    "whole numbers with points": each(
        "annotations", iscrowd=0.0, image_id=lambda a: 1.0 * a["image_id"]
    ),
    "spaces round a name": each("categories", name=lambda c: f" {c['name']}\xa0"),
    "null lists": each("images", neg_category_ids=None, coco_url=None),
    "Roboflow's parent": lambda file: (
        each("categories", supercategory="pets")(file),
        file["categories"].insert(0, {"id": 0, "name": "pets", "supercategory": "none"}),
    ),
    "a parent named as its child": lambda file: (
        each("categories", supercategory="cat")(file),
        file["categories"].insert(0, {"id": 0, "name": "cat", "supercategory": "none"}),
    ),
    "CVAT's painted masks": lambda file: file["annotations"][0].update(
        iscrowd=1, segmentation=as_rle(0), attributes={"occluded": False}
    ),
    "boxes without masks": each("annotations", segmentation=[]),
    "a degenerate polygon": each("annotations", segmentation=[[1, 1, 2, 2]]),
    "another order": lambda file: (file["images"].reverse(), file["categories"].reverse()),
}


def load(tmp_path, *changes):
    file = copy.deepcopy(CLEAN)
    for change in changes:
        change(file)
    return load_store(write_json(tmp_path / "export.json", file))


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_means_what_the_clean_file_does(name, tmp_path):
    assert meaning(load(tmp_path, EXPORTS[name])) == meaning(load(tmp_path))


def test_a_byte_order_mark_and_windows_line_ends(tmp_path):
    (tmp_path / "bom.json").write_text(json.dumps(CLEAN, indent=1), "utf-8-sig", newline="\r\n")
    assert meaning(load_store(tmp_path / "bom.json")) == meaning(load(tmp_path))


def test_real_crowds_stay_crowds_and_repairs_are_counted(tmp_path):
    store = load(tmp_path, lambda file: file["annotations"][0].update(iscrowd=1, area=None))
    assert store.crowd.sum() == 1 and store.repairs == {"missing or zero areas, measured": 1}
    assert count_classes([store]).instance_counts == [0, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (each("images", id=1), "1.jpg and 2.jpg both have the id 1"),
        (each("categories", id=1), "'cat' and 'dog' both have the id 1"),
        (each("annotations", image_id=9), 'id 9, which is not in "images"'),
        (each("annotations", category_id=9), 'id 9, which is not in "categories"'),
        (each("annotations", bbox=[1, 2, 3]), r"annotations\[0\], of image 2: its bbox"),
        (each("annotations", bbox=["nan", 2, 3, 4], segmentation=[]), "finite bbox"),
        (without("annotations", "bbox", "segmentation"), "none of its annotations has"),
        (each("annotations", segmentation="blob"), "bad segmentation"),
        (each("annotations", segmentation={"size": [5, 5], "counts": [25]}), "its mask is 5×5"),
        (each("annotations", segmentation={"size": [20, 30], "counts": [7]}), "do not add up"),
        (each("annotations", segmentation=[[1, 2] * 100_001]), "over 100,000 points"),
        (each("images", height=10**5, width=10**5), "pixels"),
        (lambda file: file.update(annotations=file["annotations"] * 5001), "the limit is 10,000"),
        (lambda file: file.pop("categories"), "categories"),
        (lambda file: file.update(images=[]), "no images"),
    ],
)
def test_what_is_ambiguous_or_too_large_is_named(change, message, tmp_path):
    with pytest.raises(UserError, match=f"export.json.*{message}"):
        load(tmp_path, change)


@pytest.mark.parametrize("content", [b"", b'{"images": [', b"\xff\xd8\xff", b"[" * 10**5])
def test_a_file_that_is_not_json_is_named(content, tmp_path):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(UserError, match=r"bad\.json"):
        load_store(tmp_path / "bad.json")


def test_the_place_of_a_fault_is_shown(tmp_path):
    (tmp_path / "bad.json").write_text('{"images": [],\n "area": None}')
    with pytest.raises(UserError, match=r"line 2, near .*area.: None"):
        load_store(tmp_path / "bad.json")


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=7) | st.dictionaries(st.sampled_from(["size", "counts"]), inner)
    ),
    max_leaves=10,
)
fields = st.sampled_from([(part, key) for part, records in CLEAN.items() for key in records[0]])


@given(st.lists(st.tuples(fields, anything), min_size=1, max_size=2))
def test_any_value_in_any_field_is_read_or_refused_by_name(tmp_path_factory, edits):
    changes = [
        lambda file, p=part, k=key, v=value: file[p][0].update({k: v})
        for (part, key), value in edits
    ]
    try:
        store = load(tmp_path_factory.mktemp("fuzz"), *changes)
    except UserError as error:
        assert "export.json" in str(error)
    else:
        assert len(store.boxes) in (2, 3) and np.isfinite(store.boxes).all()


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 2), st.floats(1, 9)), max_size=12))
def test_every_object_stays_with_its_image_in_order(tmp_path_factory, objects):
    annotations = [{"image_id": i, "category_id": c, "bbox": [0, 0, w, 1]} for i, c, w in objects]
    store = load(
        tmp_path_factory.mktemp("order"), lambda file: file.update(annotations=annotations)
    )
    for image in range(3):
        found = [(store.category[n] + 1, store.boxes[n, 2]) for n in store.objects(image)]
        assert found == [(c, w) for i, c, w in objects if i == image + 1]
    expected = [len({i for i, c, _ in objects if c == category}) for category in (1, 2)]
    assert count_classes([store]).image_counts == expected


class TestCache:
    @pytest.fixture(autouse=True)
    def cache_everything(self, monkeypatch):
        monkeypatch.setattr(cache, "_WORTH_CACHING", 0)

    def test_the_second_load_parses_nothing_and_workers_share_it(self, tmp_path, monkeypatch):
        first = load(tmp_path)
        monkeypatch.delattr(cache, "build_store")
        second = load_store(tmp_path / "export.json")
        assert meaning(second) == meaning(first) and second.mask(0) == SQUARE
        assert len(pickle.dumps(second)) < 500 and meaning(
            pickle.loads(pickle.dumps(second))
        ) == meaning(first)
        assert os.listdir(tmp_path) == ["export.json"]  # so a read-only folder works

    def test_an_edit_is_seen_even_with_the_same_size_and_date(self, tmp_path):
        old, path = load(tmp_path), tmp_path / "export.json"
        before = path.stat()
        path.write_text(path.read_text().replace("dog", "fox"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert load_store(path).categories[1].name == "fox" and not old.folder.exists()

    def test_a_damaged_cache_is_rebuilt(self, tmp_path):
        folder, expected = (store := load(tmp_path)).folder, meaning(store)
        del store
        os.truncate(folder / "boxes.npy", 140)
        assert meaning(load_store(tmp_path / "export.json")) == expected

    def test_no_place_to_cache_is_no_error(self, tmp_path, monkeypatch):
        (tmp_path / "file").touch()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
        assert len(load(tmp_path)) == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"file_name": lambda i: "images\\" + i["file_name"]},
        {"file_name": lambda i: "C:\\Users\\me\\" + i["file_name"]},
        {
            "file_name": lambda i: "/label-studio/upload/" + i["file_name"],
            "height": -1,
            "width": None,
        },
        {"coco_url": lambda i: "http://example.org/images/" + i["file_name"], "file_name": None},
    ],
)
def test_pictures_are_found_as_exports_name_them(fields, shapes, tmp_path):
    file, expected = (
        read_json(shapes / "val.json"),
        load_dataset(str(shapes / "val.json"), str(shapes / "images")),
    )
    each("images", **fields)(file)
    dataset = load_dataset(str(write_json(tmp_path / "val.json", file)), str(shapes / "images"))
    assert (
        dataset.paths.tolist() == expected.paths.tolist()
        and (dataset.sizes == expected.sizes).all()
    )


def test_pictures_of_one_name_in_two_folders_are_not_taken_for_each_other(shapes, tmp_path):
    file = read_json(shapes / "val.json")
    each("images", file_name=lambda i: f"{i['id']}/val_00001.jpg")(file)
    with pytest.raises(UserError, match="IMAGE_ROOT"):
        load_dataset(str(write_json(tmp_path / "val.json", file)), str(shapes / "images"))


def test_run_lengths_and_polygons_give_the_same_targets(shapes, tmp_path):
    file = read_json(shapes / "val.json")
    for annotation in file["annotations"]:
        rle = coco_mask.merge(coco_mask.frPyObjects(annotation["segmentation"], 96, 128))
        annotation["segmentation"] = {"size": rle["size"], "counts": rle["counts"].decode()}
    masks = []
    for path in (shapes / "val.json", write_json(tmp_path / "val.json", file)):
        dataset = load_dataset(str(path), str(shapes / "images"))
        image = int(dataset.store.object_images[0])
        scene = SceneFile(dataset, dataset.store.category, image, (200, 267))
        sample = flipped(scene.sample(with_masks=True), "horizontal")
        outlines = ops.Outlines.pack([sample.edges], len(sample.edges))
        masks.append(
            ops.rasterize(outlines, outlines.spans[0], torch.tensor(sample.boxes).float(), 28)
        )
    assert masks[0].float().mean() > 0.3 and (masks[0] != masks[1]).float().mean() < 0.05


def test_registered_datasets_are_read_like_files(shapes):
    path, root = str(shapes / "train.json"), str(shapes / "images")
    register_coco_instances("shapes_coco", {}, path, root)
    register_lvis_instances("my_v1_shapes", {}, path, root)
    expected = load_dataset(path, root)
    names = [category.name for category in expected.store.categories]
    DatasetCatalog.register("shapes_dicts", lambda: load_coco_json(path, root, "shapes_dicts"))
    for name in ("shapes_coco", "my_v1_shapes", "shapes_dicts"):
        dataset = load_dataset(name)
        assert dataset.paths.tolist() == expected.paths.tolist()
        assert (object_labels([dataset], names) == expected.store.category).all()
        assert (
            dataset.store.mask(5) == expected.store.mask(5)
            and (dataset.store.boxes == expected.store.boxes).all()
        )


@pytest.mark.parametrize("name", ["lvis_v1_train", "lvis_v0.5_val", "coco_2017_val"])
def test_the_usual_names_look_under_datasets(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"datasets/(lvis|coco)/.*json does not exist"):
        load_dataset(name)


def test_results_use_the_test_files_own_ids_and_class_order(shapes, smoke_run, tmp_path, no_report):
    file = read_json(shapes / "val.json")
    renumber(file, lambda n: f"x{100 - n}")
    test = write_json(tmp_path / "val.json", file)
    run = run_smoke(
        shapes,
        tmp_path,
        {"DATASETS.TEST": test, "MODEL.WEIGHTS": smoke_run / "model_final.pth"},
        "--eval-only",
    )
    expected = read_json(smoke_run / "scenes" / "predictions_val.json")
    expected = [
        r | {key: f"x{100 - r[key]}" for key in ("image_id", "category_id")} for r in expected
    ]
    assert sorted(map(json.dumps, read_json(run / "predictions_val.json"))) == sorted(
        map(json.dumps, expected)
    )
