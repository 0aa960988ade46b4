"""Reading and resizing images."""

import io
import logging
import struct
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
        return f"Cannot use the image {self.path}: {self.reason}."


class SkippedImages(set[str]):
    """The paths of broken images, each of which the log names once."""

    def report(self, reasons: Mapping[str, str]) -> None:
        for path in sorted(reasons.keys() - self):
            logger.warning(f"Skipping the image {path}: {reasons[path]}.")
        self.update(reasons)


class ImageFile(NamedTuple):
    """An image file whose header has been read, and whose pixels have not."""

    path: str
    data: bytes
    size: Size
    is_jpeg: bool
    orientation: int
    """The EXIF orientation that will be applied; 1 is none."""

    @staticmethod
    def open(path: str, stated_size: Size | None = None) -> "ImageFile":
        """The image as a viewer shows it, rotated by its EXIF orientation.

        If annotations state a size that only the stored pixels have, they were drawn on those.
        """
        with _reading(path):
            data = Path(path).read_bytes()
            header = Image.open(io.BytesIO(data))
            size, orientation = _displayed_size(header)
        stored = header.height, header.width
        if stored[0] * stored[1] > MAX_PIXELS:
            raise BrokenImage(path, f"it has over {MAX_PIXELS:,} pixels")
        if stated_size and stated_size != size:
            if stated_size != stored:
                sizes = [f"{width}×{height}" for height, width in (size, stated_size)]
                raise BrokenImage(path, f"it is {sizes[0]}, and its annotations say {sizes[1]}")
            size, orientation = stored, 1
        return ImageFile(path, data, size, header.format in ("JPEG", "MPO"), orientation)

    def pixels(self, size: Size | None = None) -> np.ndarray:
        """Eight-bit BGR, resized to `size` if given."""
        return resize(self.decode(size), size or self.size)

    def decode(self, min_size: Size | None = None) -> np.ndarray:
        """Eight-bit BGR. A JPEG much larger than `min_size` is decoded at a reduced size."""
        flags = cv2.IMREAD_COLOR if self.is_jpeg else cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
        decoded = self.size
        # Whole factors only: a partial block at the edge would shift the image under its boxes.
        for factor, reduced in _REDUCTIONS.items():
            sides = zip(self.size, min_size or self.size, strict=True)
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
        image = to_eight_bits(image)
        return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)


def image_size(path: str) -> Size:
    """The size that a viewer shows. Only the file's header is read."""
    with _reading(path):
        with open(path, "rb", buffering=0) as file:
            size = _plain_jpeg_size(file.read(4096))
        if size:
            return size
        with Image.open(path) as header:
            return _displayed_size(header)[0]


def _plain_jpeg_size(start: bytes) -> Size | None:
    """The size of a JPEG with no EXIF data. With Pillow, YOLO labels take half as long again."""
    place = 2 if start.startswith(b"\xff\xd8") else len(start)
    while place + 9 <= len(start):
        marker, length, height, width = struct.unpack_from(">HHxHH", start, place)
        if marker in (0xFFC0, 0xFFC1, 0xFFC2):  # the start of the frame
            return (height, width) if height and width else None
        if marker == 0xFFE1 or not 0xFFC0 < marker < 0xFFFF:  # EXIF, or no marker
            return None
        place += 2 + length
    return None


def _displayed_size(header: Image.Image) -> tuple[Size, int]:
    """The size once the EXIF orientation is applied, and that orientation."""
    has_exif = "exif" in header.info  # a TIFF's own tag is applied by both decoders
    orientation = header.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
    stored = header.height, header.width
    return stored[::-1] if orientation in (5, 6, 7, 8) else stored, orientation


def to_eight_bits(image: np.ndarray) -> np.ndarray:
    """Scales deeper pixels to 0–255, and stretches them if they use little of their range.

    Thermal and 12-bit cameras fill a small part of 16 bits, so their high byte is nearly constant.
    """
    if image.dtype == np.uint8:
        return image
    image = np.nan_to_num(image, posinf=0, neginf=0)
    low, high = np.percentile(image, [0.05, 99.95])  # a few dead pixels do not set the range
    if low == high:
        low, high = float(image.min()), float(image.max())
    if image.dtype == np.uint16 and (high - low >= 2**14 or low == high):
        return (image >> 8).astype(np.uint8)
    stretched = (image.astype(np.float32) - float(low)) * float(255 / (high - low or 1))
    return np.rint(stretched).clip(0, 255).astype(np.uint8)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise BrokenImage(path, f"it has over {MAX_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is empty, damaged or not an image"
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
