"""Drawing boxes and masks on pictures. Pictures are BGR."""

import colorsys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont

from longtail.console import printable

Colour = tuple[int, int, int]


def class_colour(label: int) -> Colour:
    """Neighbouring classes get hues that are far apart."""
    red, green, blue = colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.75, 1)
    return round(255 * blue), round(255 * green), round(255 * red)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf", size)


def draw(
    picture: np.ndarray,
    boxes: np.ndarray,
    colours: Sequence[Colour],
    captions: Sequence[str] = (),
    masks: Iterable[np.ndarray] = (),
) -> np.ndarray:
    """A copy of `picture` with its objects drawn, the first on top."""
    picture, size = picture.copy(), max(11, max(picture.shape) // 60)
    for mask, colour in zip(masks, colours, strict=False):
        inside = cv2.resize(mask, picture.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
        picture[inside] = 0.55 * picture[inside] + 0.45 * np.array(colour)
    canvas = Image.fromarray(picture)
    pen, font = ImageDraw.Draw(canvas), _font(size)
    for box, colour in list(zip(boxes.tolist(), colours, strict=True))[::-1]:
        pen.rectangle(box, outline=colour, width=max(2, size // 8))
    for box, colour, caption in list(zip(boxes.tolist(), colours, captions, strict=False))[::-1]:
        text = printable(caption).replace("\n", " ")
        width = font.getlength(text) + 4
        x, y = max(min(box[0], canvas.width - width), 0), max(box[1] - size - 3, 0)
        if text:
            pen.rectangle((x, y, x + width, y + size + 3), colour)
            pen.text((x + 2, y), text, (0, 0, 0), font)
    return np.array(canvas)


def draw_labels(
    picture: np.ndarray, boxes: np.ndarray, labels: Sequence[int], names: Sequence[str], side: int
) -> np.ndarray:
    """At `side` pixels long, and with a name only on the first of several boxes of one class."""
    scale = side / max(picture.shape)
    picture = cv2.resize(
        picture,
        None,
        fx=scale,
        fy=scale,
        interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC,
    )
    captions = [names[label] * (n == 0 or labels[n - 1] != label) for n, label in enumerate(labels)]
    return draw(picture, boxes * scale, [class_colour(label) for label in labels], captions)


def contact_sheet(pictures: Sequence[np.ndarray], columns: int, gap: int = 8) -> np.ndarray:
    height, width = np.max([picture.shape[:2] for picture in pictures], 0) + gap
    rows = -(-len(pictures) // columns)
    sheet = np.full((rows * height + gap, columns * width + gap, 3), 255, np.uint8)
    for number, picture in enumerate(pictures):
        y, x = gap + number // columns * height, gap + number % columns * width
        sheet[y : y + picture.shape[0], x : x + picture.shape[1]] = picture
    return sheet


def save_image(path: Path, picture: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, picture)[1].tobytes())
