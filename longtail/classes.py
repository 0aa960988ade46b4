"""The detector's classes, and what the training data says of each."""

from dataclasses import dataclass

FREQUENCY_GROUPS = {"r": "rare", "c": "common", "f": "frequent"}


def frequency_group(image_count: int) -> str:
    """LVIS's group for a class that is in this many training images."""
    return "r" if image_count <= 10 else "c" if image_count <= 100 else "f"


@dataclass(frozen=True)
class Classes:
    """One entry a class in each list, in the order of the model's outputs."""

    names: list[str]
    image_counts: list[int]
    instance_counts: list[int]
    mean_scales: list[float]
    """The mean of √(width × height) over the class's boxes, in pixels."""
    num_images: int

    @classmethod
    def uncounted(cls, names: list[str]) -> "Classes":
        """Classes of which no training data is known."""
        return cls(names, [0] * len(names), [0] * len(names), [0.0] * len(names), 0)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def frequencies(self) -> list[str]:
        return [frequency_group(count) for count in self.image_counts]
