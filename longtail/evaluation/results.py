"""Detections in the standard results format of COCO and LVIS."""

import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct

from longtail.data.records import Id, RunLengths, same_id, without_gc
from longtail.data.store import Store
from longtail.errors import UserError
from longtail.files import atomic_write

_CHUNK = 5000


class Detection(Struct, gc=False, omit_defaults=True):
    image_id: Id
    category_id: Id
    bbox: list[float]
    score: float
    segmentation: RunLengths | None = None


class _Fields(Struct, gc=False):
    image_id: Id
    category_id: Id
    score: float
    bbox: tuple[float, float, float, float] = (np.nan,) * 4


class _Mask(Struct, gc=False):
    segmentation: Any = None


def encode_shard(detections: Sequence[Detection]) -> bytes:
    """Some detections as a piece of a shard: each follows a comma, so that pieces join."""
    return b",\n" + msgspec.json.encode(detections)[1:-1] if detections else b""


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


@dataclass(frozen=True)
class Results:
    """A results file as columns. Masks stay unparsed until they are known to matter."""

    source: str
    image: np.ndarray  # places in the store
    category: np.ndarray
    boxes: np.ndarray  # x, y, width, height
    scores: np.ndarray
    records: Sequence[Raw]
    file: mmap.mmap

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def has_boxes(self) -> bool:
        return not np.isnan(self.boxes).any()

    @property
    def has_masks(self) -> bool:
        return bool(len(self) and self.masks(np.zeros(1, int))[0])

    def masks(self, rows: np.ndarray) -> list[Any]:
        decode = msgspec.json.Decoder(_Mask).decode
        masks = []
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK].tolist()
            masks += [decode(self.records[row]).segmentation for row in chunk]
            self.file.madvise(mmap.MADV_DONTNEED)
        return masks


@without_gc()
def read_results(path: Path, store: Store) -> Results:
    images = {same_id(store.image_id(place)): place for place in range(len(store))}
    categories = {same_id(c.id): place for place, c in enumerate(store.categories)}
    decode = msgspec.json.Decoder(_Fields, strict=False).decode
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        text = memoryview(mapped)
        records = msgspec.json.decode(text[3 * (text[:3] == b"\xef\xbb\xbf") :], type=list[Raw])
        image, category = np.empty((2, len(records)), np.int64)
        boxes, scores = np.empty((len(records), 4)), np.empty(len(records))
        for start in range(0, len(records), _CHUNK):
            mapped.madvise(mmap.MADV_DONTNEED)  # what has been read need not stay in memory
            rows = slice(start, start + _CHUNK)
            found = list(map(decode, records[rows]))
            image[rows] = _places([d.image_id for d in found], images, "image_id")
            category[rows] = _places([d.category_id for d in found], categories, "category_id")
            boxes[rows] = np.fromiter(chain(*[d.bbox for d in found]), float).reshape(-1, 4)
            scores[rows] = [d.score for d in found]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, ValueError) as error:
        raise UserError(f"{path} is not a results file for these annotations: {error}.") from error
    return Results(str(path), image, category, boxes, scores, records, mapped)


def _places(ids: list[Id], place_of: dict[Id, int], field: str) -> list[int]:
    try:
        places = {identifier: place_of[same_id(identifier)] for identifier in set(ids)}
    except KeyError as error:
        raise ValueError(f"they have no {field} {error}") from error
    return list(map(places.__getitem__, ids))
