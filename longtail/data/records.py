"""COCO's records, as loosely as exports write them. Every format is read into these."""

import codecs
import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from longtail.errors import UserError
from longtail.structures.classes import Category

Id = int | str
NULL = Raw(b"null")
T = TypeVar("T")


class Image(Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: str | None = None
    height: int | None = None
    width: int | None = None
    neg_category_ids: list[Id] | None = None
    not_exhaustive_category_ids: list[Id] | None = None


class Annotation(Struct, gc=False):
    """Its own id is not read: exports repeat them, and nothing refers to them."""

    image_id: Id
    category_id: Id
    bbox: tuple[float | None, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    segmentation: Raw = NULL
    attributes: Raw = NULL


class AnnotationFile(Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation] | None = None

    def reader_repairs(self) -> dict[str, int]:
        """What the format's reader has already repaired, and how often."""
        return {}


class RunLengths(Struct, gc=False):
    size: tuple[int, int]
    counts: str | list[int]


Segmentation = list[list[float]] | RunLengths | None


def read_json(path: Path, kind: type[T], description: str) -> T:
    """Parses a file. Numbers in quotes are taken for numbers, and NaN and Infinity for null."""
    try:
        text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        try:
            return msgspec.json.decode(text, type=kind, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return msgspec.json.decode(standard_json(text), type=kind, strict=False)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not {description}: {error}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a whole JSON file in UTF-8: {error}.") from error


def standard_json(text: bytes) -> bytes:
    """`text` with null in place of the NaN and Infinity that Python's `json` writes."""
    try:
        return msgspec.json.encode(json.loads(text))
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 24, 0) : error.pos + 16]
        raise ValueError(f"{error.msg} on line {error.lineno}, near {near!r}") from error


def as_raw(value: Any) -> Raw:
    return Raw(msgspec.json.encode(value))


def same_id(identifier: Id) -> Id:
    """One value for 7 and "7", which some files mix."""
    if isinstance(identifier, str) and identifier.isdecimal() and identifier[0] != "0":
        return int(identifier)
    return 0 if identifier == "0" else identifier
