"""Drawing boxes and masks on BGR images."""

import colorsys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont

from longtail.console import printable

Color = tuple[int, int, int]


def class_color(label: int) -> Color:
    """Neighbouring classes get hues that are far apart."""
    red, green, blue = colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.75, 1)
    return round(255 * blue), round(255 * green), round(255 * red)


def caption_size(image: np.ndarray) -> int:
    return max(11, max(image.shape) // 60)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf", size)


def draw(
    image: np.ndarray,
    boxes: np.ndarray,
    colors: Sequence[Color],
    captions: Sequence[str] = (),
    masks: Iterable[np.ndarray] = (),
) -> np.ndarray:
    """A copy of `image` with its objects drawn, the first on top. Masks are uint8, of its size."""
    image, size = image.copy(), caption_size(image)
    for mask, color in zip(masks, colors, strict=False):
        rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
        if len(rows):
            window = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
            tinted = cv2.transform(image[window], np.c_[0.55 * np.eye(3), 0.45 * np.array(color)])
            image[window] = cv2.copyTo(tinted, mask[window].copy(), image[window].copy())
    canvas = Image.fromarray(image)
    pen, font = ImageDraw.Draw(canvas), _font(size)
    for box, color in list(zip(boxes.tolist(), colors, strict=True))[::-1]:
        pen.rectangle(box, outline=color, width=max(2, size // 8))
    for box, color, caption in list(zip(boxes.tolist(), colors, captions, strict=False))[::-1]:
        text = printable(caption).replace("\n", " ")
        width = font.getlength(text) + 4
        x, y = max(min(box[0], canvas.width - width), 0), max(box[1] - size - 3, 0)
        if text:
            pen.rectangle((x, y, x + width, y + size + 3), color)
            pen.text((x + 2, y), text, (0, 0, 0), font)
    return np.array(canvas)


def draw_labels(
    image: np.ndarray, boxes: np.ndarray, labels: Sequence[int], names: Sequence[str], side: int
) -> np.ndarray:
    """Scales the long side to `side`. Of several boxes of one class, only the first is named."""
    scale = side / max(image.shape)
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=method)
    captions = [
        "" if row and labels[row - 1] == label else names[label] for row, label in enumerate(labels)
    ]
    return draw(image, boxes * scale, [class_color(label) for label in labels], captions)


def contact_sheet(images: Sequence[np.ndarray], columns: int, gap: int = 8) -> np.ndarray:
    height, width = np.max([image.shape[:2] for image in images], 0) + gap
    rows = -(-len(images) // columns)
    sheet = np.full((rows * height + gap, columns * width + gap, 3), 255, np.uint8)
    for number, image in enumerate(images):
        y, x = gap + number // columns * height, gap + number % columns * width
        sheet[y : y + image.shape[0], x : x + image.shape[1]] = image
    return sheet


def encode_image(image: np.ndarray, suffix: str = ".jpg") -> bytes:
    return cv2.imencode(suffix, image)[1].tobytes()


def decode_own_jpeg(path: Path) -> np.ndarray | None:
    """The file's pixels if it begins as `encode_image`'s do, with no metadata of a camera's."""
    header = encode_image(np.zeros((1, 1, 3), np.uint8)).partition(b"\xff\xc0")[0]  # to the size
    data = path.read_bytes() if path.is_file() else b""
    if not data.startswith(header):
        return None
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
