"""The validation split of a dataset that has none."""

import shutil

import numpy as np
import pytest
from PIL import Image

from longtail.data.cache import load_store
from longtail.data.datasets import count_classes, load_dataset
from longtail.data.splits import train_and_val
from longtail.errors import UserError


def write(folder, images):
    """`images` maps each name to the seed of its pixels and to its objects' classes."""
    folder.mkdir(parents=True)
    for name, (seed, labels) in images.items():
        pixels = np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{name}.png")
        (folder / f"{name}.txt").write_text("".join(f"{n} 0.5 0.5 0.5 0.5\n" for n in labels))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    images = {f"plain{n}": (n, [0] + [1] * (n < 4) + [2] * (n == 9)) for n in range(20)}
    images |= {f"{kind}{n}": (20 + n, [0]) for n in range(8) for kind in ("twin", "copy of twin")}
    images |= {f"o{n // 3}_jpg.rf.{n:04x}": (30 + n, [0]) for n in range(24)}
    return write(tmp_path_factory.mktemp("split") / "data", images)


def names(store):
    return {name.decode() for name in store.file_names}


def originals(store):
    return {name.removeprefix("copy of ").split(".")[0] for name in names(store)}


@pytest.mark.parametrize("seed", range(4))
def test_copies_stay_together_and_rare_classes_keep_most(seed, folder, tmp_path):
    train, val = map(load_store, train_and_val(folder, tmp_path / "split.json", seed))
    assert len(train) + len(val) == 60 and 12 <= len(val) <= 14
    assert not originals(train) & originals(val)
    assert count_classes([train]).instance_counts == [len(train), 3, 1]
    assert count_classes([val]).instance_counts == [len(val), 1, 0]


def test_the_split_is_seeded_and_saved(folder, tmp_path):
    def held_out(run, seed, dataset=folder):
        return names(
            load_dataset(train_and_val(dataset, tmp_path / run / "split.json", seed)[1]).store
        )

    first = held_out("a", 0)
    assert held_out("b", 0) == first != held_out("c", 1)
    assert (
        held_out("a", 1) == first == held_out("a", 1, shutil.copytree(folder, tmp_path / "moved"))
    )
    with pytest.raises(UserError, match=r"split\.json is a split of"):
        held_out("a", 0, write(tmp_path / "other", {"x": (0, [0])}))


def test_a_part_keeps_its_masks_and_its_lists_of_classes(shapes, tmp_path):
    whole = load_store(shapes / "train.json")
    val = load_store(train_and_val(shapes / "train.json", tmp_path / "split.json")[1])
    for image, name in enumerate(val.file_names):
        own, original = val.objects(image), whole.objects(whole.file_names.tolist().index(name))
        assert (val.boxes[own] == whole.boxes[original]).all()
        assert list(map(val.mask, own)) == list(map(whole.mask, original))
    assert len(val) == 8 and len(val.negative_starts) == 9


def test_a_dataset_with_a_validation_split_keeps_it(shapes, tmp_path):
    assert train_and_val(shapes, tmp_path / "split.json") == (f"{shapes}:train", f"{shapes}:val")
    assert not list(tmp_path.iterdir())


def test_too_few_images_are_refused(tmp_path):
    with pytest.raises(UserError, match="too few"):
        train_and_val(write(tmp_path / "data", {"a": (0, [0])}), tmp_path / "split.json")


def test_test_images_with_no_labels_do_not_validate(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "data/train")
    write(tmp_path / "data/test", {"x": (0, [])})
    (tmp_path / "data/classes.txt").write_text("a\nb\nc\n")
    train, val = map(load_store, train_and_val(tmp_path / "data", tmp_path / "split.json"))
    assert len(train) + len(val) == 60
