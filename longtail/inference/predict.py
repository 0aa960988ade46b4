"""Detecting in a user's images and videos, and saving the results."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import hotcoco
import msgspec
import numpy as np

from longtail.console import Progress
from longtail.data.coco_file import CocoFile
from longtail.data.images import Size, resize
from longtail.drawing import class_color, draw, encode_image
from longtail.errors import UserError
from longtail.inference.batched import consume_beside
from longtail.inference.detector import Detector
from longtail.inference.earlier_predictions import DESCRIPTION
from longtail.inference.prediction_files import PredictionFiles
from longtail.inference.streaming import Loaded, detect_stream, load_files
from longtail.inference.video import BrokenVideo, VideoReader, write_video
from longtail.inference.yolo_labels import class_files, label_path, label_text
from longtail.structures.predictions import Predictions

logger = logging.getLogger(__name__)

_DRAWN_SIDES = (480, 1600)  # the long side: enough for captions, and not too much to draw fast


class _Result(NamedTuple):
    image: Loaded
    found: Predictions
    """In the original's pixels."""
    shown: Predictions
    """Those that reach their threshold, in the canvas's pixels if there is a canvas."""
    shown_size: Size


class Predictor:
    """Runs a detector over the inputs of `files`, and writes their outputs."""

    def __init__(
        self, detector: Detector, files: PredictionFiles, threshold: float | None, polygons: bool
    ) -> None:
        """`threshold` overrides the detector's own. `polygons` puts masks in the YOLO labels."""
        if polygons and not detector.cfg.MODEL.MASK_ON:
            raise UserError("--yolo-masks needs a model that predicts masks. Use --yolo.")
        self.detector, self.files, self.outputs = detector, files, files.outputs
        self.thresholds, self.polygons = detector.class_thresholds(threshold), polygons

    def run(self) -> int:
        """Returns how many of the inputs could not be read."""
        files = self.files
        skipped = len(files.images) - self._predict_images() if files.images else 0
        for path in files.videos:
            try:
                self._predict_video(path)
            except BrokenVideo as error:
                logger.warning(error)
                skipped += 1
        if files.copies:
            for name, content in class_files(self.detector.class_names).items():
                self.outputs.write_bytes(files.dataset / name, content)
            logger.info(f"{files.dataset} has the detections as a YOLO dataset.")
        files.remove_stale()
        return skipped

    def _predict_images(self) -> int:
        """Returns how many could be read."""
        files, classes = self.files, self.detector.classes
        info = {"description": DESCRIPTION, "image_root": str(files.root)}
        coco = CocoFile(classes.ids, classes.names, info)
        progress = Progress("Detecting in images", len(files.images))

        def save(results: list[_Result]) -> None:
            for result in results:
                path, found = files.images[result.image.number], result.found
                name, labels = path.relative_to(files.root).as_posix(), found.category.tolist()
                coco.add(name, result.image.size, found.corners, labels, **_columns(found))
                if files.drawings:
                    self.outputs.write_bytes(files.drawings[path], encode_image(self._draw(result)))
                if files.copies:
                    self._add_to_dataset(files.copies[path], path.read_bytes(), result)
            progress.advance(len(results))

        make_canvas = _canvas if files.drawings or self.polygons else None
        images = load_files(self.detector.cfg, files.images, make_canvas)
        consume_beside(self._detect(images, keep_all=True), save)
        coco.write(self.outputs, files.predictions)
        logger.info(f"{files.predictions} has the detections in {len(coco.images):,} images.")
        return len(coco.images)

    def _predict_video(self, path: Path) -> None:
        files, video, times = self.files, VideoReader(path), deque[float]()
        progress = Progress(f"Detecting in {path.name}", video.stated_length)

        def frames() -> Iterator[Loaded]:
            for number, (seconds, bgr) in enumerate(video):
                times.append(seconds)
                frame = Loaded.of(self.detector.cfg, number, bgr)
                yield frame._replace(canvas=bgr) if files.drawn_videos or files.copies else frame

        def save(results: list[_Result]) -> None:
            for result in results:
                record = self._frame_record(result, times.popleft())
                records.write(msgspec.json.encode(record) + b"\n")
                if files.drawn_videos:
                    add_frame(self._draw(result))
                if files.copies and result.image.canvas is not None:
                    copy = files.copies[path] / f"{result.image.number:06d}.jpg"
                    self._add_to_dataset(copy, encode_image(result.image.canvas), result)
            progress.advance(len(results))

        with ExitStack() as stack:
            records = stack.enter_context(self.outputs.write(files.frame_records[path]))
            if files.drawn_videos:
                drawn = write_video(self.outputs, files.drawn_videos[path], video.frame_rate)
                add_frame = stack.enter_context(drawn)
            consume_beside(self._detect(frames(), keep_all=False), save)
        logger.info(f"{files.frame_records[path]} has the detections in {progress.done:,} frames.")

    def _detect(self, images: Iterable[Loaded], keep_all: bool) -> Iterator[list[_Result]]:
        """Without `keep_all`, `found` too has only the detections that reach their threshold."""
        model, cfg = self.detector.model, self.detector.cfg
        min_score = 0.0 if keep_all else float(self.thresholds.min())
        for detected in detect_stream(model, cfg, images, min_score=min_score):
            # Masks are pasted again at the canvas's size, which a huge image's far exceeds.
            sizes = [
                image.size if image.canvas is None else image.canvas.shape[:2]
                for image in detected.images
            ]
            shown = detected.above(self.thresholds).predictions(sizes)
            found = detected.predictions() if keep_all else shown
            yield list(map(_Result, detected.images, found, shown, sizes))

    def _draw(self, result: _Result) -> np.ndarray:
        assert result.image.canvas is not None
        shown, names = result.shown, self.detector.class_names
        return draw(
            result.image.canvas,
            shown.corners,
            [class_color(label) for label in shown.category],
            [f"{names[c]} {s:.2f}" for c, s in zip(shown.category, shown.scores, strict=True)],
            map(hotcoco.mask.decode, shown.masks or ()),
        )

    def _add_to_dataset(self, path: Path, image_file: bytes, result: _Result) -> None:
        self.outputs.write_bytes(path, image_file)
        text = label_text(result.shown, result.shown_size, self.polygons)
        self.outputs.write_bytes(label_path(self.files.dataset, path), text)

    def _frame_record(self, result: _Result, seconds: float) -> dict[str, Any]:
        found, categories = result.found, self.detector.classes.categories
        columns = {
            "category_id": [categories[label].id for label in found.category],
            "name": [categories[label].name for label in found.category],
            "bbox": found.boxes.round(2).tolist(),
            **_columns(found),
        }
        rows = zip(*columns.values(), strict=True)
        detections = [dict(zip(columns, row, strict=True)) for row in rows]
        return {"frame": result.image.number, "time": round(seconds, 3), "detections": detections}


def _columns(found: Predictions) -> dict[str, Any]:
    scores = {"score": found.scores.astype(float).round(6).tolist()}
    return scores if found.masks is None else scores | {"segmentation": found.masks}


def _canvas(bgr: np.ndarray) -> np.ndarray:
    size = np.array(bgr.shape[:2])
    scale = np.clip(size.max(), *_DRAWN_SIDES) / size.max()
    height, width = np.rint(size * scale).astype(int).clip(1).tolist()
    return resize(bgr, (height, width))
