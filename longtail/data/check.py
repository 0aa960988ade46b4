"""Looking a dataset over before any training."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path

import numpy as np

from longtail.console import Progress, table
from longtail.data.cache import load_store
from longtail.data.datasets import count_classes, inspect_images, with_images
from longtail.data.image_names import find_images
from longtail.data.images import BrokenImage, ImageFile
from longtail.data.store import Store
from longtail.errors import UserError, some
from longtail.mosaicos.object_centric import find_object_centric
from longtail.structures.classes import FREQUENCY_GROUPS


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
    repaired: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [self._histogram(), self._totals()] if self.classes else []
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
    annotations: Path, images: Path | None = None, object_centric: Sequence[str] = ()
) -> Findings:
    """With no `images`, the pictures are checked only if some lie beside the annotations."""
    try:
        store = load_store(annotations)
    except UserError as error:
        return Findings(faults=[str(error)])
    classes = count_classes([store])
    columns = (classes.names, classes.frequencies, classes.image_counts, classes.instance_counts)
    findings = Findings(
        images=len(store),
        objects=len(store.category),
        with_masks=int(np.count_nonzero(np.diff(store.mask_starts))),
        labels="federated" if store.is_federated else "exhaustive",
        groups={group: classes.frequencies.count(group) for group in FREQUENCY_GROUPS},
        classes=[ClassRow(*row) for row in zip(*columns, strict=True)],
        repaired=store.repairs,
    )
    if not classes.num_images:
        findings.faults.append(f"{annotations} has no objects.")
    _check_images(
        str(annotations), store, images or annotations.parent, images is not None, findings
    )
    if object_centric:
        try:
            pictures = find_object_centric(object_centric, store.categories)
        except UserError as error:
            findings.faults.append(str(error))
        else:
            counts = np.bincount(pictures.labels, minlength=len(classes)).tolist()
            for row, count in zip(findings.classes, counts, strict=True):
                row.object_centric = count
            findings.notes.append(pictures.coverage(classes.names))
            _decode_all(pictures.paths, None, findings)
    return findings


def _check_images(name: str, store: Store, root: Path, is_given: bool, findings: Findings) -> None:
    paths, missing = find_images(store, root)
    if not is_given and len(missing) == len(store):
        findings.notes.append("The images were not checked: --images says where they are.")
    elif missing:
        findings.faults.append(f"{len(missing):,} images are not in {root}: {some(missing)}.")
    elif _decode_all(paths, store.sizes, findings):
        try:
            findings.repaired = with_images(name, store, paths).store.repairs
        except UserError as error:
            findings.faults.append(str(error))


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
