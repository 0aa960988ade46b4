"""Images for the report: the worst mistakes in the rarest classes, and sample mosaics."""

import os
from typing import NamedTuple, cast

import cv2
import numpy as np

from longtail.checkpoint.run_folder import PSEUDO_LABELS
from longtail.data.image_names import find_images
from longtail.data.images import ImageFile
from longtail.data.object_centric import ObjectCentric
from longtail.drawing import Color, draw
from longtail.errors import UserError
from longtail.evaluation.errors import Verdict
from longtail.mosaicos.mosaic_files import mosaic_stream, previews
from longtail.mosaicos.tiles import choose_tiles
from longtail.names import PSEUDO_LABEL_METHODS
from longtail.report.saved_run import Analysis, SavedRun
from longtail.structures.classes import FREQUENCY_GROUPS

_COUNT, _SIDE = 10, 280
_TRUTH, _ALARM = (90, 220, 90), (80, 70, 240)


class Thumbnail(NamedTuple):
    caption: str
    jpeg: bytes


def mistakes(analysis: Analysis) -> dict[str, list[Thumbnail]]:
    """The largest objects that were not found, and the most confident false alarms, one a class."""
    store, errors, found = analysis.store, analysis.errors, analysis.detections
    paths, missing = find_images(store, analysis.image_root)
    if missing:
        raise UserError(f"{len(missing):,} test images are not in {analysis.image_root}.")
    present = set(analysis.groups[store.category])
    group = next((key for key in FREQUENCY_GROUPS if key in present), "")
    names, in_group = [category.name for category in store.categories], analysis.groups == group

    def thumbnail(image: int, box: np.ndarray, color: Color, caption: str) -> Thumbnail:
        height, width = store.sizes[image].tolist()
        file = ImageFile.open(os.fsdecode(paths[image]), (height, width) if height else None)
        return Thumbnail(caption, _jpeg(_close_up(file.pixels(), box, color)))

    misses, alarms = [], []
    lost = np.flatnonzero((errors.objects > Verdict.CORRECT) & in_group[store.category])
    for index in _worst(lost, store.areas[lost], store.category[lost]):
        verdict = Verdict(errors.objects[index])
        why = (
            f"taken for {names[errors.taken_for[index]]}"
            if verdict == Verdict.WRONG_CLASS
            else verdict
        )
        caption = f"{names[store.category[index]]}: {why}"
        misses.append(thumbnail(store.object_images[index], store.boxes[index], _TRUTH, caption))

    scores, category = found.scores[errors.confident], found.category[errors.confident]
    false = np.flatnonzero((errors.detections > Verdict.CORRECT) & in_group[category])
    for index in _worst(false, scores[false], category[false]):
        row = errors.confident[index]
        caption = (
            f"{names[category[index]]} {scores[index]:.2f}: {Verdict(errors.detections[index])}"
        )
        alarms.append(thumbnail(found.image[row], found.boxes[row], _ALARM, caption))
    where = f" in {FREQUENCY_GROUPS[group]} classes" if group else ""
    return {f"Largest misses{where}": misses, f"Most confident false alarms{where}": alarms}


def _worst(rows: np.ndarray, badness: np.ndarray, category: np.ndarray) -> np.ndarray:
    order = np.argsort(-badness, kind="stable")
    return rows[order[np.sort(np.unique(category[order], return_index=True)[1])[:_COUNT]]]


def _close_up(image: np.ndarray, box: np.ndarray, color: Color) -> np.ndarray:
    """A square round `box`, which is x, y, width, height."""
    scale = _SIDE / min(max(1.5 * box[2:].max(), 48), 1.04 * max(image.shape))
    shift = _SIDE / 2 - scale * (box[:2] + box[2:] / 2)
    slack = _SIDE - scale * np.array(image.shape[1::-1])
    shift = np.where(slack > 0, slack / 2, shift.clip(np.minimum(slack, 0), 0))
    move = np.column_stack([scale * np.eye(2), shift])
    square = cv2.warpAffine(image, move, (_SIDE, _SIDE), borderValue=(245, 243, 242))
    corners = np.concatenate([box[:2], box[:2] + box[2:].clip(0)]) * scale + np.tile(shift, 2)
    return draw(square, corners[None], [color])


def sample_mosaics(run: SavedRun, object_centric: ObjectCentric | None) -> list[Thumbnail]:
    """As the first stage with mosaics makes them."""
    assert run.mosaic_stage
    name, cfg = run.mosaic_stage
    mosaic = cfg.INPUT.MOSAIC
    is_labelled = mosaic.BOXES in PSEUDO_LABEL_METHODS
    boxes = str(run.folder / name / PSEUDO_LABELS) if is_labelled else mosaic.BOXES
    tiles = choose_tiles(
        boxes, mosaic.CROP, run.classes.names, lambda: cast(ObjectCentric, object_centric)
    )
    stream = mosaic_stream(tiles, mosaic.GRID, mosaic.SAME_CLASS, 0, 0)
    return [Thumbnail("", _jpeg(image)) for image in previews(stream, run.classes.names, 5, 360)]


def _jpeg(image: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
