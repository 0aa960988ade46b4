"""Reading and writing video files, one frame at a time."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from longtail.errors import UserError
from longtail.files import draft_folder
from longtail.outputs import Outputs

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts")


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES) and not name.startswith(".")


class BrokenVideo(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"Skipping the video {path}: it is empty, damaged or not a video.")


class VideoReader:
    """Iterates once over a file's frames, in BGR and turned as a player shows them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._capture = cv2.VideoCapture(_for_opencv(path), cv2.CAP_FFMPEG)
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        if not self._capture.grab():
            raise BrokenVideo(path)
        self.frame_rate: float = self._capture.get(cv2.CAP_PROP_FPS)
        self.stated_length = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))

    def __iter__(self) -> Iterator[tuple[float, np.ndarray]]:
        """Each frame's time in seconds, and its pixels."""
        count, has_frame = 0, True
        while has_frame:
            yield self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, self._capture.retrieve()[1]
            count, has_frame = count + 1, self._capture.grab()
        self._capture.release()
        if count < 0.9 * self.stated_length:  # some containers only estimate their length
            logger.warning(
                f"{self.path} ends after {count:,} of its {self.stated_length:,} frames. "
                "It may be damaged."
            )


@contextmanager
def write_video(
    outputs: Outputs, path: Path, frame_rate: float
) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that adds a BGR frame. The MP4 file gets its name once it is whole."""
    writer, count = cv2.VideoWriter(), 0
    with draft_folder(path) as folder:
        draft = folder / "video.mp4"  # the suffix chooses the container

        def add(frame: np.ndarray) -> None:
            nonlocal count
            if not count:
                codec, rate = cv2.VideoWriter.fourcc(*"mp4v"), round(frame_rate, 2)
                writer.open(_for_opencv(draft), cv2.CAP_FFMPEG, codec, rate, frame.shape[1::-1])
            writer.write(frame)
            count += 1

        try:
            yield add
        finally:
            writer.release()
        # OpenCV reports no failed write, so read back what it made.
        written = cv2.VideoCapture(_for_opencv(draft), cv2.CAP_FFMPEG)
        if written.get(cv2.CAP_PROP_FRAME_COUNT) != count:
            raise UserError(f"Cannot write the video {path}. Is the disk full?")
        outputs.move_in(draft, path)


def _for_opencv(path: Path) -> Any:
    """Absolute, so that FFmpeg takes no name for a URL. A str that is not UTF-8 crashes OpenCV."""
    name = os.path.abspath(path)
    return name if name.isprintable() else os.fsencode(name)
