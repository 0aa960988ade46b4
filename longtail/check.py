"""Looking a dataset over before any training."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path

import numpy as np

from longtail.console import Progress, table
from longtail.data.cache import read_split
from longtail.data.datasets import count_classes, inspect_images, with_images
from longtail.data.formats import Split, find_splits
from longtail.data.image_names import find_images, image_folder
from longtail.data.images import BrokenImage, ImageFile
from longtail.data.object_centric import find_object_centric
from longtail.data.store import Store
from longtail.errors import UserError, some
from longtail.structures.classes import FREQUENCY_GROUPS, Category


@dataclass
class ClassRow:
    name: str
    group: str
    images: int
    instances: int
    object_centric: int | None = None


@dataclass
class Findings:
    images: int = 0
    objects: int = 0
    with_masks: int = 0
    labels: str = ""
    groups: dict[str, int] = field(default_factory=dict)
    classes: list[ClassRow] = field(default_factory=list)
    splits: dict[str, dict[str, int]] = field(default_factory=dict)
    """The images and objects of each split, if there are several."""
    repaired: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [self._histogram(), self._totals()] if self.classes else []
        lines += [
            f"Split {name}: {counts['images']:,} images, {counts['objects']:,} objects."
            for name, counts in self.splits.items()
        ]
        lines += self.notes
        lines += [f"Repaired: {repair}: {count:,}." for repair, count in self.repaired.items()]
        lines += [f"Fault: {fault}" for fault in self.faults] or ["No faults."]
        return "\n".join(lines)

    def _histogram(self) -> str:
        rows = sorted(self.classes, key=lambda row: -row.instances)
        unit = np.log1p(max(rows[0].instances, 1)) / 24
        header = ["class", "log scale", "group", "images", "instances", "object-centric"]
        shown = len(header) - (rows[0].object_centric is None)
        cells = (
            [row.name, "█" * round(np.log1p(row.instances) / unit), *astuple(row)[1:]][:shown]
            for row in rows
        )
        return table(header[:shown], cells, labels=3)

    def _totals(self) -> str:
        groups = (f"{self.groups[key]:,} {name}" for key, name in FREQUENCY_GROUPS.items())
        return (
            f"\n{self.images:,} images with {self.labels} labels; {self.objects:,} objects, "
            f"{self.with_masks:,} with masks.\n{len(self.classes):,} classes: {', '.join(groups)}."
        )


def check(
    dataset: str | Path, images: str | Path | None = None, object_centric: Sequence[str] = ()
) -> Findings:
    """Checks every split. The classes and totals are those of the first, which trains.

    With no `images`, the images are checked only if some are found with the annotations.
    """
    findings, categories = Findings(), []
    try:
        splits = find_splits(dataset, images or "")
    except UserError as error:
        return Findings(faults=[str(error)])
    for split in splits:
        prefix = f"{split.name}: " if len(splits) > 1 else ""
        try:
            store = read_split(split)
            if split is splits[0]:
                _describe(store, split, findings)
                categories = store.categories
            if len(splits) > 1:
                findings.splits[split.name] = {"images": len(store), "objects": len(store.boxes)}
            findings.repaired |= {prefix + repair: n for repair, n in store.repairs.items()}
            store = _check_images(store, split, bool(images), findings)
            findings.repaired |= {prefix + repair: n for repair, n in store.repairs.items()}
        except UserError as error:
            findings.faults.append(str(error))
    if object_centric and categories:
        _check_object_centric(object_centric, categories, findings)
    return findings


def _describe(store: Store, split: Split, findings: Findings) -> None:
    classes = count_classes([store])
    columns = (classes.names, classes.frequencies, classes.image_counts, classes.instance_counts)
    findings.images, findings.objects = len(store), len(store.category)
    findings.with_masks = int(np.count_nonzero(np.diff(store.mask_starts)))
    findings.labels = "federated" if store.is_federated else "exhaustive"
    findings.groups = {group: classes.frequencies.count(group) for group in FREQUENCY_GROUPS}
    findings.classes = [ClassRow(*row) for row in zip(*columns, strict=True)]
    if not classes.num_images:
        findings.faults.append(f"{split.origin} has no objects.")


def _check_object_centric(
    folders: Sequence[str], categories: list[Category], findings: Findings
) -> None:
    try:
        found = find_object_centric(folders, categories)
    except UserError as error:
        findings.faults.append(str(error))
        return
    counts = np.bincount(found.labels, minlength=len(categories)).tolist()
    for row, count in zip(findings.classes, counts, strict=True):
        row.object_centric = count
    findings.notes.append(found.coverage([category.name for category in categories]))
    _decode_all(found.paths, None, findings)


def _check_images(store: Store, split: Split, is_given: bool, findings: Findings) -> Store:
    """Returns the store, with any repairs that only the images' own sizes call for."""
    root = image_folder(store, split.image_folders)
    paths, missing = find_images(store, root)
    if not is_given and len(missing) == len(store):
        note = "The images were not checked: --images says where they are."
        findings.notes += [] if note in findings.notes else [note]
    elif missing:
        findings.faults.append(f"{len(missing):,} images are not in {root}: {some(missing)}.")
    elif _decode_all(paths, store.sizes, findings):
        return with_images(split.origin, store, paths).store
    return store


def _decode_all(paths: np.ndarray, sizes: np.ndarray | None, findings: Findings) -> bool:
    """Returns whether every image is usable."""
    progress, broken, undecided = Progress("Checking images", len(paths)), [], []
    for image, result in enumerate(inspect_images(paths, sizes)):
        progress.advance()
        if isinstance(result, BrokenImage):
            broken.append(str(result))
        elif sizes is not None and _size_cannot_confirm(result, is_stated=sizes[image, 0] > 0):
            undecided.append(result.path)
    findings.faults += broken
    if undecided:
        findings.notes.append(
            "These images will be rotated or mirrored as their EXIF data says. If they were "
            f"labelled without that, their boxes will be wrong: {some(undecided)}."
        )
    return not broken


def _size_cannot_confirm(image: ImageFile, is_stated: bool) -> bool:
    """Whether EXIF data moves the pixels, and no stated size shows that the labels moved too."""
    if image.orientation in (5, 6, 7, 8):
        return not is_stated or image.size[0] == image.size[1]
    return image.orientation in (2, 3, 4)
