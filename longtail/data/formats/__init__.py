"""Dataset formats. Each is one function that finds its splits among a folder's files.

A format that an outside file registers is found like the built-in ones:

    @DATASET_FORMAT_REGISTRY.register()
    def my_format(listing: Listing) -> list[Split]: ...
"""

from longtail.data.formats import coco, labelme, voc, yolo  # noqa: F401  they register themselves
from longtail.data.formats.base import DATASET_FORMAT_REGISTRY, Records, Split
from longtail.data.formats.discovery import find_split, find_splits, is_dataset, split_name
from longtail.data.formats.listing import Listing

__all__ = [
    "DATASET_FORMAT_REGISTRY",
    "Listing",
    "Records",
    "Split",
    "find_split",
    "find_splits",
    "is_dataset",
    "split_name",
]
