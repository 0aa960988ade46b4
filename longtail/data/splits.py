"""Making a validation split for a dataset that has none."""

import logging
import os
from pathlib import Path

import msgspec
import numpy as np

from longtail.data.cache import read_split
from longtail.data.copies import copy_groups
from longtail.data.datasets import Dataset, load_dataset, trainable
from longtail.data.formats import find_splits, split_name
from longtail.data.formats.discovery import parse_name
from longtail.data.formats.held_out import HeldOut, image_names
from longtail.errors import UserError
from longtail.outputs import Outputs

logger = logging.getLogger(__name__)

VAL_SHARE = 0.2
MAX_VAL_IMAGES = 5000
MAX_CLASS_SHARE = 1 / 3  # of a class's objects, and of its images, that may be held out


def train_and_val(
    name: str | Path, file: Path, seed: int = 0, image_root: str = ""
) -> tuple[str, str]:
    """The names of the dataset's training and validation splits.

    If it has no labelled val or test split, one is made and saved in `file`, or read from there.
    """
    train = split_name(name, "train", image_root)
    for split in find_splits(name, image_root) if train != str(name) else ():
        if split.name in ("val", "test") and len(read_split(split).boxes):
            return train, f"{name}:{split.name}"

    path, words = parse_name(train)
    whole = ":".join([os.path.abspath(path), *words])
    image_root = os.path.abspath(os.path.expanduser(image_root)) if image_root else ""
    outputs = Outputs(file.parent, "split", option="OUTPUT_DIR")
    if file.exists():
        saved = HeldOut.read(file)
        if saved.dataset == whole:
            return f"{file}:train", f"{file}:val"
        names = image_names(load_dataset(whole, image_root).store)
        if not set(saved.held_out_images) <= set(names):
            raise UserError(f"{file} is a split of {saved.dataset}. Choose another OUTPUT_DIR.")
        saved.dataset, saved.image_root = whole, image_root  # the dataset has moved
    else:
        outputs.check([file])
        dataset = load_dataset(whole, image_root)
        is_val = hold_out(dataset, seed)
        held_out = np.array(image_names(dataset.store))[is_val].tolist()
        saved = HeldOut(whole, image_root, seed, held_out)
        logger.info(
            f"{name} has no validation split, so {is_val.sum():,} of its {len(dataset):,} images "
            f"are held out. {file} lists them."
        )
    outputs.write_bytes(file, msgspec.json.format(msgspec.json.encode(saved), indent=1) + b"\n")
    return f"{file}:train", f"{file}:val"


def hold_out(dataset: Dataset, seed: int) -> np.ndarray:
    """Which images validate: about a fifth, with every class that can spare some examples."""
    # A fixed camera's frames can all look alike, and must then be divided anyway.
    for compare_pixels in (True, False):
        groups = copy_groups(dataset.paths, compare_pixels)
        is_val = _hold_out_groups(dataset, np.unique(groups, return_inverse=True)[1], seed)
        if is_val.sum() >= _target(dataset) / 2:
            break
    if not is_val[dataset.store.object_images[trainable(dataset.store)]].any():
        raise UserError(
            f"{dataset.name} has too few labelled images to hold any out for validation: a class "
            "must be in three different images. Label more, or give DATASETS.TEST."
        )
    return is_val


def _target(dataset: Dataset) -> int:
    return min(max(round(VAL_SHARE * len(dataset)), 1), MAX_VAL_IMAGES)


def _hold_out_groups(dataset: Dataset, groups: np.ndarray, seed: int) -> np.ndarray:
    store, keep = dataset.store, trainable(dataset.store)
    num_classes, group_sizes = len(store.categories), np.bincount(groups)
    # One row for each pair of a group and a class in it, with its number of objects.
    pairs = groups[store.object_images[keep]] * num_classes + store.category[keep]
    pairs, objects = np.unique(pairs, return_counts=True)
    owner, classes = np.divmod(pairs, num_classes)
    costs = np.column_stack([objects, np.ones_like(objects)])
    totals = np.zeros((num_classes, 2), np.int64)
    np.add.at(totals, classes, costs)
    allowed, spent = np.floor(totals * MAX_CLASS_SHARE + 1e-9), np.zeros_like(totals)
    first_rows = np.searchsorted(owner, np.arange(len(group_sizes) + 1))
    is_held, room = np.zeros(len(group_sizes), bool), _target(dataset)

    def take(group: int) -> bool:
        nonlocal room
        rows = slice(first_rows[group], first_rows[group + 1])
        if is_held[group] or (spent[classes[rows]] + costs[rows] > allowed[classes[rows]]).any():
            return False
        if group_sizes[group] > MAX_CLASS_SHARE * len(dataset):
            return False
        spent[classes[rows]] += costs[rows]
        is_held[group], room = True, room - group_sizes[group]
        return True

    rng = np.random.default_rng(seed)
    for label in np.argsort(totals[:, 1], kind="stable"):  # the rarest first, while there is room
        if room > 0 and not spent[label].any():
            any(map(take, rng.permutation(owner[classes == label])))
    for group in rng.permutation(len(group_sizes)):
        if room <= 0:
            break
        take(group)
    return is_held[groups]
