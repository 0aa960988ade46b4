"""The labelling job: in chunks, each saved as it is done, so that a stopped job can continue."""

import glob
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torchvision.ops import nms

from longtail.checkpoint.digests import digest_of_weights
from longtail.config import as_dict
from longtail.console import Progress
from longtail.data.coco_file import CocoFile, read_header
from longtail.data.datasets import ImageFiles
from longtail.data.object_centric import ObjectCentric
from longtail.data.records import read_json
from longtail.errors import UserError
from longtail.files import atomic_write
from longtail.inference.streaming import detect_stream, load_files
from longtail.modeling import DecoupledDetector, DetectionModel
from longtail.mosaicos.pseudo_labels.classifier import train_classifier
from longtail.mosaicos.pseudo_labels.lore import Lore
from longtail.outputs import Outputs
from longtail.structures.classes import Classes

logger = logging.getLogger(__name__)

_FORMAT = {"longtail_format": 1}
CHUNK = 1024
# For the labelling detector's config: 300 boxes an image, however faint.
LABELLING_OVERRIDES = (
    *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0),
    *("TEST.DETECTIONS_PER_IMAGE", 300),
    *("TEST.ORACLE_CLASSES", False),
)


class _Labelled(NamedTuple):
    """One image's line in a saved chunk."""

    image: int
    size: tuple[int, int]
    boxes: list[list[float]]
    classes: list[int]


def check_output(output: Path) -> Outputs:
    """Raises a UserError unless pseudo-labels may be written to `output`. Returns their writer."""
    outputs = Outputs(output.parent, "pseudo-label")
    if not outputs.has_record(output) and _job_of(output):
        outputs.adopt([output])
    outputs.check([output])
    return outputs


def label_images(
    model: DetectionModel,
    cfg: CfgNode,
    classes: Classes,
    images: ObjectCentric,
    method: str,
    output: Path,
) -> None:
    """Writes `output` as a COCO-format file, unless this very job already has."""
    job = _fingerprint(model, cfg, images, method)
    if comm.all_gather(_job_of(output))[0] == job:
        logger.info(f"{output} already has these labels.")
        return
    outputs = check_output(output)
    work = output.with_name(f".{output.name}.{job}")
    work.mkdir(parents=True, exist_ok=True)
    lore = None
    if method == "lore":
        classifier = train_classifier(
            cfg, images, len(classes), model.device, work / "classifier.pth"
        )
        lore = Lore(classifier, cfg.PSEUDO_LABELS.LORE)

    # Small enough to give every process some.
    size = min(CHUNK, -(-len(images) // 8))
    chunks = {work / f"{start}.json": start for start in range(0, len(images), size)}
    mine = list(chunks.items())[comm.get_rank() :: comm.get_world_size()]
    waiting = [(path, start) for path, start in mine if not path.exists()]
    progress = Progress(f"Labelling images ({method})", len(waiting) * size)
    for path, start in waiting:
        rows = np.arange(start, min(start + size, len(images)))
        labelled = list(_label(model, cfg, classes, images, rows, method, lore))
        with atomic_write(path) as journal:
            journal.write(msgspec.json.encode(labelled))
        progress.advance(size)
    comm.synchronize()

    if comm.is_main_process():
        info = {"description": f"Model-labelled boxes ({method})", "job": job}
        file = CocoFile(classes.ids, classes.names, info | _FORMAT)
        _assemble(chunks, images, file, outputs, output)
        _remove_work(output)
    comm.synchronize()


def _assemble(
    chunks: Iterable[Path], images: ObjectCentric, file: CocoFile, outputs: Outputs, output: Path
) -> None:
    home = output.parent.resolve()
    for path in chunks:
        for one in read_json(path, list[_Labelled], "a part of a labelling job"):
            name = os.path.relpath(os.fsdecode(images.paths[one.image]), home)
            file.add(name, one.size, np.array(one.boxes), one.classes)
    if not file.num_objects:
        raise UserError("The detector found no box. Lower PSEUDO_LABELS.THRESHOLD.")
    file.write(outputs, output)
    counts = f"{file.num_objects:,} boxes in {len(file.images):,} of {len(images):,} images"
    logger.info(f"{output} has {counts}.")


def _remove_work(output: Path) -> None:
    """Deletes the saved chunks of this job, and of any stopped job for the same file."""
    for work in output.parent.glob(f".{glob.escape(output.name)}.{'[0-9a-f]' * 16}/"):
        for pattern in ("[0-9]*.json", "classifier.pth", ".*.partial"):
            for path in work.glob(pattern):
                path.unlink()
        with suppress(OSError):
            work.rmdir()


def _label(
    model: DetectionModel,
    cfg: CfgNode,
    classes: Classes,
    source: ObjectCentric,
    rows: np.ndarray,
    method: str,
    lore: Lore | None,
) -> Iterator[_Labelled]:
    """The images at `rows` that get any box."""
    settings, paths = cfg.PSEUDO_LABELS, source.paths[rows]
    thresholds = np.full(len(classes), -1.0 if lore else settings.THRESHOLD)
    if method.startswith("calibrated"):
        counts = np.maximum(classes.image_counts, 1)
        thresholds *= (counts / counts.max()) ** settings.GAMMA

    sizes, found = np.zeros((len(rows), 2), np.int64), {}
    for detected in detect_stream(model, cfg, load_files(cfg, paths), masks=False):
        for loaded, own in zip(detected.images, detected.predictions(), strict=True):
            sizes[loaded.number], own = loaded.size, own[own.scores > thresholds[own.category]]
            if len(own):
                found[loaded.number] = own.corners, own.category
    if lore or method.endswith("relabelled"):
        for image, (boxes, _) in found.items():
            # Boxes that had different classes now have the same, and may be duplicates.
            keep = nms(
                torch.from_numpy(boxes), -torch.arange(len(boxes)).float(), settings.NMS_THRESH
            )
            found[image] = boxes[keep.numpy()], np.full(len(keep), source.labels[rows[image]])
    if lore:
        found = lore.select(ImageFiles("images", paths, sizes), found)
    for image, (boxes, labels) in sorted(found.items()):
        height, width = sizes[image].tolist()
        yield _Labelled(int(rows[image]), (height, width), boxes.tolist(), labels.tolist())


def _fingerprint(model: DetectionModel, cfg: CfgNode, images: ObjectCentric, method: str) -> str:
    settings = (method, as_dict(cfg.PSEUDO_LABELS), cfg.INPUT.MIN_SIZE_TEST, cfg.TEST.NORCAL_GAMMA)
    digest = hashlib.sha256(repr(settings).encode() + images.paths.tobytes())
    for value in model.parameters():
        digest.update(value.detach().cpu().numpy().tobytes())
    if isinstance(model, DecoupledDetector):  # whose classifier has no parameters
        own = cfg.INPUT.MAX_SIZE_TEST, digest_of_weights(model.classifier.state_dict())
        digest.update(repr(own).encode())
    return digest.hexdigest()[:16]


def _job_of(output: Path) -> str | None:
    header = read_header(output)
    return header["info"].get("job") if header else None
