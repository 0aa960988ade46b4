"""Which files `predict` reads, and where it writes the results of each."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from longtail.data.images import is_image_name
from longtail.errors import UserError
from longtail.inference.earlier_predictions import earlier_predictions
from longtail.inference.video import is_video_name
from longtail.inference.yolo_labels import class_files, label_path
from longtail.outputs import Outputs

logger = logging.getLogger(__name__)


class PredictionFiles:
    """The inputs and outputs of one call. Making it checks that every output may be written."""

    def __init__(self, inputs: Sequence[str], folder: Path, draw: bool, yolo: bool) -> None:
        self.outputs = Outputs(folder, "predict", durable=False)
        self.predictions, self.dataset = folder / "predictions.json", folder / "yolo"
        if not self.outputs.has_record(self.predictions):
            self.outputs.adopt(earlier_predictions(self.predictions))
        paths = _find_inputs(inputs, self.outputs)
        self.outputs.protect(paths)
        self.videos = [path for path in paths if is_video_name(path.name)]
        self.images = [path for path in paths if not is_video_name(path.name)]
        self.root = Path(os.path.commonpath([path.parent for path in self.images or paths]))

        self.drawings = _place(self.images, folder / "pictures", ".jpg") if draw else {}
        videos = _place(self.videos, folder / "videos", ".mp4")
        self.drawn_videos = videos if draw else {}
        self.frame_records = {path: own.with_suffix(".jsonl") for path, own in videos.items()}
        self.copies = _place(paths, self.dataset / "images") if yolo else {}
        """In the YOLO dataset: each image's copy, and each video's folder of frames."""
        self.outputs.check(self._planned())

    def remove_stale(self) -> None:
        """Deletes what an earlier call wrote, except a YOLO dataset that the user has corrected."""
        dataset = self._earlier_dataset()
        is_corrected = not self.copies and not all(map(self.outputs.owns, dataset))
        self.outputs.remove_stale(keep=dataset if is_corrected else ())

    def _earlier_dataset(self) -> list[Path]:
        return [path for path in self.outputs.recorded() if path.is_relative_to(self.dataset)]

    def _planned(self) -> Iterator[Path]:
        if self.images:
            yield self.predictions
        for paths in (self.drawings, self.drawn_videos, self.frame_records):
            yield from paths.values()
        if self.copies:
            yield from (self.dataset / name for name in class_files([]))
            yield from self._earlier_dataset()  # a corrected label needs its image and classes
        for path, copy in self.copies.items():
            if is_video_name(path.name):  # its length is not known yet
                for first in (copy / "000000.jpg", label_path(self.dataset, copy / "000000.jpg")):
                    yield from (first, *first.parent.glob("[0-9]" * 6 + f"*{first.suffix}"))
            else:
                yield from (copy, label_path(self.dataset, copy))


def _find_inputs(inputs: Sequence[str], outputs: Outputs) -> list[Path]:
    """The files named, and the images and videos in the folders and patterns, each once."""
    found = []
    for text in inputs:
        path = Path(text).expanduser()
        matches = [path] if path.is_file() else sorted(_matches(path))
        if not matches:
            raise UserError(f"There are no images or videos at {text}.")
        files = [file for file in matches if not outputs.owns(file)] or matches
        if passed_over := len(matches) - len(files):
            logger.info(f"Leaving out {passed_over:,} files at {text} that predict wrote earlier.")
        found += [Path(os.path.abspath(file)) for file in files]
    return list(dict.fromkeys(found))


def _matches(pattern: Path) -> Iterator[Path]:
    names = [pattern] if pattern.exists() else glob.glob(str(pattern), recursive=True)
    for path in map(Path, names):
        for file in path.rglob("*") if path.is_dir() else [path]:
            is_media = is_image_name(file.name) or is_video_name(file.name)
            if is_media and not file.is_dir() and not file.parent.name.startswith(".longtail-"):
                yield file


def _place(paths: Sequence[Path], folder: Path, suffix: str = "") -> dict[Path, Path]:
    """A name in `folder` for each path, with the same sub-folders, that ends in `suffix`.

    No two have the same stem, even where case is ignored: the later ones are numbered.
    """
    if not paths:
        return {}
    root = os.path.commonpath([path.parent for path in paths])
    names = {path: path.relative_to(root) for path in paths}
    taken = set(_keys(parent for name in names.values() for parent in name.parents))
    placed = {}
    for path in sorted(paths, key=lambda path: path.suffix != suffix):  # these keep their names
        name = names[path]
        if suffix and name.suffix != suffix:
            name = name.with_name(name.name + suffix)
        unique, number = name, 1
        while not taken.isdisjoint(keys := _keys([unique, Path(f"{unique.with_suffix('')}.txt")])):
            number += 1
            unique = name.with_stem(f"{name.stem}.{number}")
        taken.update(keys)
        placed[path] = folder / unique
    return placed


def _keys(names: Iterable[Path]) -> list[str]:
    return [name.as_posix().casefold() for name in names]
