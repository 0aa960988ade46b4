"""The detector's classes, and what the training data says of each."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

FREQUENCY_GROUPS = {"r": "rare", "c": "common", "f": "frequent"}


def frequency_group(image_count: int) -> str:
    """LVIS's group for a class that is in this many training images."""
    return "r" if image_count <= 10 else "c" if image_count <= 100 else "f"


class Category(Struct, omit_defaults=True):
    id: int | str
    name: str
    supercategory: str | None = None
    synset: str | None = None
    synonyms: list[str] | None = None
    frequency: str | None = None


def numbered_after(known: Sequence[Category], names: Sequence[str]) -> list[Category]:
    """New categories, whose ids follow the known ones."""
    last = max((int(own.id) for own in known if str(own.id).isdecimal()), default=0)
    return [Category(number, name) for number, name in enumerate(names, last + 1)]


@dataclass(frozen=True)
class Classes:
    """One entry a class in each list, in the order of the model's outputs."""

    categories: list[Category]
    """As the training file has them, with the user's own ids."""
    image_counts: list[int]
    instance_counts: list[int]
    mean_scales: list[float]
    """The mean of √(width × height) over the class's boxes, in pixels."""
    num_images: int
    """The number of training images that have objects."""

    @classmethod
    def uncounted(cls, categories: list[Category]) -> "Classes":
        """Classes of which no training data is known."""
        count = len(categories)
        return cls(categories, [0] * count, [0] * count, [0.0] * count, 0)

    def __len__(self) -> int:
        return len(self.categories)

    @property
    def names(self) -> list[str]:
        return [category.name for category in self.categories]

    @property
    def ids(self) -> list[int | str]:
        return [category.id for category in self.categories]

    @property
    def frequencies(self) -> list[str]:
        return [frequency_group(count) for count in self.image_counts]
