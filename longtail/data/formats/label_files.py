"""What the formats with one label file for each image have in common."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from longtail.data.formats.base import Records, Split
from longtail.data.formats.listing import Listing, folder_and_stem
from longtail.data.images import Size
from longtail.data.records import AnnotationFile
from longtail.errors import UserError

MAX_LABEL_BYTES = 2**24

Reader = Callable[[str, Listing, Records], None]
"""Adds one label file's image and objects. A ValueError says what is wrong with the file."""


def label_file_splits(
    listing: Listing, by_split: Mapping[str, Sequence[str]], read_one: Reader
) -> list[Split]:
    def read(labels: Sequence[str]) -> AnnotationFile:
        records = Records()
        for label in labels:
            try:
                read_one(label, listing, records)
            except ValueError as error:
                raise UserError(f"{label}: {error}.") from error
        return records.file()

    return [
        Split(
            name,
            common_folder(labels),
            [*labels, *listing.images],
            partial(read, labels),
            [Path(listing.root)],
        )
        for name, labels in by_split.items()
        if labels
    ]


def common_folder(paths: Sequence[str]) -> str:
    return os.path.commonpath({path.rpartition("/")[0] or "/" for path in paths})


def image_name(label: str, stated_name: str | None, listing: Listing) -> str:
    """The label file's stem comes first: the name inside goes stale when files are renamed."""
    stated = (stated_name or "").strip().replace("\\", "/")
    if image := listing.image_of(label, stated):
        return listing.name_of(image)
    beside = os.path.normpath(os.path.join(os.path.dirname(label), stated))
    if os.path.isfile(beside):
        return listing.name_of(beside)
    stem = folder_and_stem(label)[1]
    is_plausible = folder_and_stem(stated)[1] == stem or (stated and listing.images)
    return stated if is_plausible else stem + os.path.splitext(stated)[1]


def read_bounded(path: str, limit: int = MAX_LABEL_BYTES) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise UserError(f"{path} is over the limit of {limit:,} bytes.")
        return file.read()


def read_lines(path: str, limit: int = MAX_LABEL_BYTES) -> list[str]:
    try:
        return read_bounded(path, limit).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not text in UTF-8. Save it in that encoding.") from error


def read_xml(path: str) -> ElementTree.Element:
    """Refuses entities, by which a small file could expand without limit."""
    text = read_bounded(path)
    if b"<!ENTITY" in text.replace(b"\0", b""):  # in UTF-16 as well
        raise ValueError("it declares XML entities, which are not read")
    try:
        return ElementTree.fromstring(text.lstrip())
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"it is not whole XML: {error}") from error


def xml_numbers(element: ElementTree.Element, *tags: str) -> list[float]:
    try:
        return [float(element.findtext(tag) or "") for tag in tags]
    except ValueError as error:
        found = ", ".join(f"{tag} {element.findtext(tag)!r}" for tag in tags)
        raise ValueError(f"<{element.tag}> needs numbers, and has {found}") from error


def xml_size(element: ElementTree.Element | None, height: str, width: str) -> Size | None:
    """None where a tool left the size out, or blank."""
    texts = [element.findtext(tag, "") if element is not None else "" for tag in (height, width)]
    try:
        return int(float(texts[0])), int(float(texts[1]))
    except (ValueError, OverflowError):
        return None


def xml_class_name(element: ElementTree.Element) -> str:
    if name := element.findtext("name", "").strip():
        return name
    raise ValueError("an <object> has no <name>")
