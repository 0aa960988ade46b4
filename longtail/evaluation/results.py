"""Detections in the standard results format of COCO and LVIS."""

import codecs
import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct

from longtail.data.records import NULL, Id, Image, same_id, standard_json
from longtail.data.segmentation import has_numbers, measure, parse_mask
from longtail.data.store import Store
from longtail.errors import UserError
from longtail.evaluation.result_ids import LEFT_OUT, Places
from longtail.files import atomic_write
from longtail.garbage import without_gc
from longtail.structures.classes import Category
from longtail.structures.predictions import Predictions

_CHUNK = 5000


class _Record(Struct, gc=False, omit_defaults=True):
    image_id: Id
    category_id: Id
    bbox: list[float]
    score: float
    segmentation: Any = None


class _Fields(Struct, gc=False):
    image_id: Id
    category_id: Id
    score: float
    bbox: tuple[float, ...] | None = None
    segmentation: Raw = NULL


class _CocoFile(Struct):
    """Detections as the annotations of a COCO file, as `longtail predict` writes them."""

    annotations: list[Raw]
    images: list[Image] = []
    categories: list[Category] = []


class _Mask(Struct, gc=False):
    segmentation: Any = None


_decode_fields = msgspec.json.Decoder(_Fields, strict=False).decode
_decode_mask = msgspec.json.Decoder(_Mask).decode


def encode_shard(
    found: Predictions, image_ids: Sequence[Id], category_ids: Sequence[Id | None]
) -> bytes:
    """A piece of a shard, in the user's own ids. It begins with a comma, so that pieces join.

    A class whose id is None is not in the user's file, and is left out.
    """
    records: Iterable[_Record] = map(
        _Record,
        [image_ids[image] for image in found.image.tolist()],
        [category_ids[label] for label in found.category.tolist()],
        found.boxes.round(3).tolist(),
        found.scores.tolist(),
        found.masks or [None] * len(found),
    )
    records = [record for record in records if record.category_id is not None]
    return b",\n" + msgspec.json.encode(records)[1:-1] if records else b""


def join_shards(shards: Iterable[Path], path: Path) -> None:
    """Makes one results file of the shards, and removes them."""
    shards = list(shards)
    with atomic_write(path) as file:
        file.write(b"[")
        for shard in shards:
            with shard.open("rb") as source:
                source.seek(1 if file.tell() == 1 else 0)
                while piece := source.read(2**24):
                    file.write(piece)
        file.write(b"\n]\n")
    for shard in shards:
        shard.unlink()


@dataclass
class MasksInFile(Sequence[Any]):
    """The masks of a results file, each of which stays unparsed until it is asked for."""

    path: Path
    file: mmap.mmap
    records: Sequence[Raw]
    numbers: np.ndarray  # each mask's place in `records`, some of which are not scored
    _reads: int = 0

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, row: Any) -> Any:
        self._reads += 1
        if self._reads % _CHUNK == 0:
            self.file.madvise(mmap.MADV_DONTNEED)
        return _decode_mask(self.records[self.numbers[row]]).segmentation


@without_gc()
def read_results(path: Path, store: Store) -> Predictions:
    """Reads a list of detections, or a COCO file whose annotations have scores.

    Images and categories are given as their places in `store`.
    """
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        records, places = _records(memoryview(mapped), store)
        image, category = np.empty((2, len(records)), np.int64)
        boxes, scores, has_masks = np.empty((len(records), 4)), np.empty(len(records)), False
        for start in range(0, len(records), _CHUNK):
            mapped.madvise(mmap.MADV_DONTNEED)  # what has been read need not stay in memory
            rows = slice(start, start + _CHUNK)
            found = _detections(records[rows], start)
            image[rows] = _places([d.image_id for d in found], places.images, "image_id")
            category[rows] = _places(
                [d.category_id for d in found], places.categories, "category_id"
            )
            coordinates = chain.from_iterable([d.bbox or () for d in found])
            boxes[rows] = np.fromiter(coordinates, float).reshape(-1, 4)
            scores[rows] = [d.score for d in found]
            has_masks = has_masks or any(
                d.segmentation is not NULL and has_numbers(d.segmentation) for d in found
            )
        for field, is_finite in ("score", np.isfinite(scores)), ("bbox", np.isfinite(boxes).all(1)):
            if not is_finite.all():
                raise ValueError(f"detection {is_finite.argmin()}: its {field} is not finite")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a results file for these annotations: {error}.") from error

    keep = (image != LEFT_OUT) & (category != LEFT_OUT)
    merged = [places.images.get(new, LEFT_OUT) for _, new in store.aliases.images]
    keep[_repeats(np.flatnonzero(np.isin(image, merged)), records, image, category, boxes)] = False
    if not keep.all():
        image, category, boxes, scores = image[keep], category[keep], boxes[keep], scores[keep]
    masks = MasksInFile(path, mapped, records, np.flatnonzero(keep)) if has_masks else None
    return Predictions(image, category, boxes, scores, masks)


def _records(text: memoryview, store: Store) -> tuple[list[Raw], Places]:
    decode = msgspec.json.Decoder(list[Raw] | _CocoFile, strict=False).decode
    try:
        content = decode(text[3:] if text[:3] == codecs.BOM_UTF8 else text)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        content = decode(standard_json(bytes(text)))
    if isinstance(content, list):
        return content, Places.by_id(store)
    return content.annotations, Places.by_name(store, content.images, content.categories)


def _detections(records: Sequence[Raw], first_number: int) -> list[_Fields]:
    """Each has a box, which is its mask's if it came with none."""
    found = []
    for number, record in enumerate(records, first_number):
        try:
            detection = _decode_fields(record)
            if not detection.bbox:
                mask = parse_mask(detection.segmentation)
                if mask is None:
                    raise ValueError("it has neither a bbox nor a segmentation")
                detection.bbox = measure(mask)[0]
            elif len(detection.bbox) != 4:
                raise ValueError("its bbox must be x, y, width, height")
        except ValueError as error:
            raise ValueError(f"detection {number}: {error}") from error
        found.append(detection)
    return found


def _repeats(rows: np.ndarray, records: Sequence[Raw], *columns: np.ndarray) -> list[int]:
    """The `rows` that repeat a detection made under another id of the same image."""
    first_ids: dict[bytes, Id] = {}
    repeats = []
    for row in rows.tolist():
        image_id = same_id(_decode_fields(records[row]).image_id)
        key = b"".join(column[row].tobytes() for column in columns)
        if first_ids.setdefault(key, image_id) != image_id:
            repeats.append(row)
    return repeats


def _places(ids: list[Id], place_of: dict[Id, int], field: str) -> list[int]:
    try:
        places = {identifier: place_of[same_id(identifier)] for identifier in set(ids)}
    except KeyError as error:
        raise ValueError(f"they have no {field} {error}") from error
    return list(map(places.__getitem__, ids))
