"""Pascal VOC: one XML file for each image, as labelImg, CVAT, Label Studio and Roboflow write."""

from pathlib import Path
from xml.etree.ElementTree import Element

from longtail.data.formats.base import DATASET_FORMAT_REGISTRY, Records, Split
from longtail.data.formats.label_files import (
    image_name,
    label_file_splits,
    read_lines,
    read_xml,
    xml_class_name,
    xml_numbers,
    xml_size,
)
from longtail.data.formats.listing import Listing, key_of, split_word

# LabelMe's XML has the same root, and <imagesize> in place of <size>.
_PATTERN = rb"(?s)\A(?!.*<imagesize>).*?<annotation[\s>]"


@DATASET_FORMAT_REGISTRY.register()
def voc(listing: Listing) -> list[Split]:
    labels = listing.label_files(".xml", _PATTERN)
    if not labels:
        return []
    return label_file_splits(listing, _listed(listing, labels) or listing.by_split(labels), _read)


def _listed(listing: Listing, labels: list[str]) -> dict[str, list[str]]:
    """The splits that ImageSets/Main lists. Labels that are in none are in the split `other`."""
    split_of: dict[tuple[str, str], str] = {}
    lists = [Path(path) for path in listing.files(".txt") if "/ImageSets/" in path]
    lists = [path for path in lists if path.parent.name == "Main"] or lists
    for path in sorted(lists, key=lambda path: split_word(path.stem) is not None):
        # cat_train.txt lists one class. What trainval.txt lists and val.txt does not, trains.
        if "_" not in path.stem:
            home = next(folder for folder in path.parents if folder.name == "ImageSets").parent
            split = split_word(path.stem) or "train"
            for line in filter(None, map(str.strip, read_lines(str(path)))):
                split_of[key_of(f"{home}/{line}.xml")] = split
    groups: dict[str, list[str]] = {}
    for label in labels:
        groups.setdefault(split_of.get(key_of(label), "other"), []).append(label)
    if "other" in groups and "train" not in groups:
        groups["train"] = groups.pop("other")
    return groups if any(key_of(label) in split_of for label in labels) else {}


def _read(label: str, listing: Listing, records: Records) -> None:
    root = read_xml(label)
    size = xml_size(root.find("size"), "height", "width")
    records.add_image(image_name(label, root.findtext("filename"), listing), size)
    for element in root.findall("object"):  # not its <part>s, such as a person's head
        box = element.find("bndbox")
        records.add_object(
            xml_class_name(element),
            None if box is None else xml_numbers(box, "xmin", "ymin", "xmax", "ymax"),
            [_points(polygon) for polygon in element.findall("polygon") if len(polygon) >= 6],
            crowd=element.findtext("difficult", "").strip().lower() in ("1", "true"),
            rotation=_rotation(element),
        )


def _points(polygon: Element) -> list[float]:
    """Roboflow's <x1>, <y1>, <x2> and so on."""
    numbers = range(1, len(polygon) // 2 + 1)
    return xml_numbers(polygon, *(f"{axis}{number}" for number in numbers for axis in "xy"))


def _rotation(element: Element) -> float:
    """CVAT's."""
    for attributes in element.findall("attributes"):
        for attribute in attributes:
            if attribute.findtext("name") == "rotation":
                return xml_numbers(attribute, "value")[0]
    return 0
