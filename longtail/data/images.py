"""Reading and resizing pictures."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from longtail.errors import UserError

logger = logging.getLogger(__name__)

MAX_PIXELS = 170_000_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
SHRINK_BY_AREA = 1.5  # from this factor on, as bilinear sampling would skip pixels and alias
_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # see MAX_PIXELS

Size = tuple[int, int]
"""Height and width."""


class BrokenImage(UserError):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot use the picture {self.path}: {self.reason}."


class SkippedImages(set[str]):
    """The paths of broken pictures, each of which the log names once."""

    def report(self, reasons: Mapping[str, str]) -> None:
        for path in sorted(reasons.keys() - self):
            logger.warning(f"Skipping the picture {path}: {reasons[path]}.")
        self.update(reasons)


class ImageFile(NamedTuple):
    """A picture file whose header has been read, and whose pixels have not."""

    path: str
    data: bytes
    size: Size
    is_jpeg: bool
    orientation: int
    """The EXIF orientation that will be applied; 1 is none."""

    @staticmethod
    def open(path: str, stated_size: Size | None = None) -> "ImageFile":
        """The picture as a viewer shows it, turned by its EXIF orientation.

        If annotations state a size that only the unturned pixels have, they were drawn on those.
        """
        with _reading(path):
            data = Path(path).read_bytes()
            header = Image.open(io.BytesIO(data))
            has_exif = "exif" in header.info  # a TIFF's own tag is applied by both decoders
            orientation = header.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
        stored = header.height, header.width
        if stored[0] * stored[1] > MAX_PIXELS:
            raise BrokenImage(path, f"it has over {MAX_PIXELS:,} pixels")
        size = stored[::-1] if orientation in (5, 6, 7, 8) else stored
        if stated_size and stated_size != size:
            if stated_size != stored:
                sizes = [f"{width}×{height}" for height, width in (size, stated_size)]
                raise BrokenImage(path, f"it is {sizes[0]}, and its annotations say {sizes[1]}")
            size, orientation = stored, 1
        return ImageFile(path, data, size, header.format in ("JPEG", "MPO"), orientation)

    def pixels(self, size: Size | None = None) -> np.ndarray:
        """Eight-bit BGR, at `size` if given. A JPEG that shrinks a lot is decoded small."""
        size, flags, decoded = size or self.size, cv2.IMREAD_COLOR, self.size
        # Whole factors only: a partial block at the edge would shift the picture under its boxes.
        for factor, reduced in _REDUCTIONS.items():
            sides = zip(self.size, size, strict=True)
            if self.is_jpeg and all(a % factor == 0 and a >= b * factor for a, b in sides):
                flags, decoded = reduced, (self.size[0] // factor, self.size[1] // factor)
                break
        if self.orientation == 1:
            flags |= cv2.IMREAD_IGNORE_ORIENTATION
        image = cv2.imdecode(np.frombuffer(self.data, np.uint8), flags)
        if image is None:
            raise BrokenImage(self.path, "it is cut short or damaged")
        if image.shape[:2] != decoded:
            raise BrokenImage(self.path, "decoders disagree on its orientation")
        return resize(image, size)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise BrokenImage(path, f"it has over {MAX_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is empty, damaged or not a picture"
        raise BrokenImage(path, reason) from error


def resize(image: np.ndarray, size: Size) -> np.ndarray:
    if image.shape[:2] == size:
        return image
    method = cv2.INTER_AREA if size[0] * SHRINK_BY_AREA < image.shape[0] else cv2.INTER_LINEAR
    return cv2.resize(image, size[::-1], interpolation=method)


def fit(sizes: np.ndarray, short_side: np.ndarray | int, longest: int) -> np.ndarray:
    """`sizes` [..., 2] scaled as detectron2's `ResizeShortestEdge` does; side 0 leaves them."""
    side = np.asarray(short_side)[..., None]
    scaled = sizes * (side / sizes.min(-1, keepdims=True))
    scaled = scaled * np.minimum(longest / scaled.max(-1, keepdims=True).clip(1), 1)
    return np.where(side > 0, (scaled + 0.5).astype(np.int64).clip(1), sizes)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")
