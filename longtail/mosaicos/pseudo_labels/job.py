"""The labelling job: in chunks, each saved as it is done, so that a stopped job can go on."""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torchvision.ops import nms

from longtail.config import as_dict
from longtail.console import Progress
from longtail.data.coco_file import CocoFile
from longtail.data.datasets import ImageFiles, usable_images
from longtail.data.records import read_json
from longtail.errors import UserError
from longtail.files import atomic_write
from longtail.inference.batched import detect_all
from longtail.modeling import LongTailRCNN
from longtail.mosaicos.object_centric import ObjectCentric
from longtail.mosaicos.pseudo_labels.classifier import train_classifier
from longtail.mosaicos.pseudo_labels.lore import Lore
from longtail.structures.classes import Classes

logger = logging.getLogger(__name__)

_FORMAT = {"longtail_format": 1}
CHUNK = 1024
# For the labelling detector's config: 300 boxes a picture, however faint.
LABELLING_OVERRIDES = (
    *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0),
    *("TEST.DETECTIONS_PER_IMAGE", 300),
    *("TEST.ORACLE_CLASSES", False),
)


class Labelled(NamedTuple):
    picture: int
    size: tuple[int, int]
    boxes: list[list[float]]
    classes: list[int]


class _Header(msgspec.Struct):
    info: dict[str, Any]


def label_images(
    model: LongTailRCNN,
    cfg: CfgNode,
    classes: Classes,
    pictures: ObjectCentric,
    method: str,
    output: Path,
) -> None:
    """Writes `output` as a COCO-format file, unless this very job already has."""
    job = _fingerprint(model, cfg, pictures, method)
    earlier = comm.all_gather(_job_of(output) if output.exists() else "")[0]
    if earlier is None:
        raise UserError(f"{output} exists and is not a pseudo-label file. Choose another name.")
    if earlier == job:
        logger.info(f"{output} already has these labels.")
        return
    work = output.with_name(f".{output.name}.{job}")
    work.mkdir(parents=True, exist_ok=True)
    lore = None
    if method == "lore":
        classifier = train_classifier(
            cfg, pictures, len(classes), model.device, work / "classifier.pth"
        )
        lore = Lore(classifier, cfg.PSEUDO_LABELS.LORE)

    # Small enough to give every process some.
    size = min(CHUNK, -(-len(pictures) // 8))
    chunks = {work / f"{start}.json": start for start in range(0, len(pictures), size)}
    mine = list(chunks.items())[comm.get_rank() :: comm.get_world_size()]
    waiting = [(path, start) for path, start in mine if not path.exists()]
    progress = Progress(f"Labelling pictures ({method})", len(waiting) * size)
    for path, start in waiting:
        rows = np.arange(start, min(start + size, len(pictures)))
        labelled = list(_label(model, cfg, classes, pictures, rows, method, lore))
        with atomic_write(path) as journal:
            journal.write(msgspec.json.encode(labelled))
        progress.advance(size)
    comm.synchronize()

    if comm.is_main_process():
        info = {"description": f"Model-labelled boxes ({method})", "job": job}
        _assemble(chunks, pictures, CocoFile(classes.ids, classes.names, info | _FORMAT), output)
        shutil.rmtree(work)
    comm.synchronize()


def _assemble(
    chunks: Iterable[Path], pictures: ObjectCentric, file: CocoFile, output: Path
) -> None:
    home = output.parent.resolve()
    for path in chunks:
        for one in read_json(path, list[Labelled], "a part of a labelling job"):
            name = os.path.relpath(os.fsdecode(pictures.paths[one.picture]), home)
            file.add(name, one.size, np.array(one.boxes), one.classes)
    if not file.num_objects:
        raise UserError("The detector found no box. Lower PSEUDO_LABELS.THRESHOLD.")
    file.write(output)
    counts = f"{file.num_objects:,} boxes in {len(file.images):,} of {len(pictures):,} pictures"
    logger.info(f"{output} has {counts}.")


def _label(
    model: LongTailRCNN,
    cfg: CfgNode,
    classes: Classes,
    source: ObjectCentric,
    rows: np.ndarray,
    method: str,
    lore: Lore | None,
) -> Iterator[Labelled]:
    """The pictures at `rows` that get any box."""
    pictures, usable = usable_images("pictures", source.paths[rows])
    rows, settings = rows[usable], cfg.PSEUDO_LABELS
    thresholds = np.full(len(classes), -1.0 if lore else settings.THRESHOLD)
    if method.startswith("calibrated"):
        counts = np.maximum(classes.image_counts, 1)
        thresholds *= (counts / counts.max()) ** settings.GAMMA

    found = dict(_candidates(model, cfg, pictures, thresholds))
    if lore or method.endswith("relabelled"):
        for image, (boxes, _) in found.items():
            # Boxes that had different classes now have the same, and may be duplicates.
            keep = nms(
                torch.from_numpy(boxes), -torch.arange(len(boxes)).float(), settings.NMS_THRESH
            )
            found[image] = boxes[keep.numpy()], np.full(len(keep), source.labels[rows[image]])
    if lore:
        found = lore.select(pictures, found)
    for image, (boxes, labels) in sorted(found.items()):
        height, width = pictures.sizes[image].tolist()
        yield Labelled(int(rows[image]), (height, width), boxes.tolist(), labels.tolist())


def _candidates(
    model: LongTailRCNN, cfg: CfgNode, pictures: ImageFiles, thresholds: np.ndarray
) -> Iterator[tuple[int, tuple[np.ndarray, np.ndarray]]]:
    """Each picture's boxes above their class's threshold, best first, and their classes."""
    for found in detect_all(model, cfg, pictures, masks=False, is_chunk=True):
        passes = found.scores > thresholds[found.classes]
        for image in np.unique(found.image[passes]).tolist():
            keep = passes & (found.image == image)
            yield image, (found.boxes[keep], found.classes[keep])


def _fingerprint(model: LongTailRCNN, cfg: CfgNode, pictures: ObjectCentric, method: str) -> str:
    settings = (method, as_dict(cfg.PSEUDO_LABELS), cfg.INPUT.MIN_SIZE_TEST, cfg.TEST.NORCAL_GAMMA)
    digest = hashlib.sha256(repr(settings).encode() + pictures.paths.tobytes())
    for value in model.parameters():
        digest.update(value.detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _job_of(output: Path) -> str | None:
    with suppress(UserError):
        return read_json(output, _Header, "pseudo-labels").info.get("job")
    return None
