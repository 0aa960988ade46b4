"""Labelled descriptions of boxes, from which the classifier is fitted."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

BACKGROUND = -1
MAX_BACKGROUND = 8000
_MAX_OF_A_CLASS, _MAX_OF_ALL_CLASSES = 500, 40_000
_BATCHES_AT_ONCE = 256


class Examples(NamedTuple):
    """N rows, on the CPU."""

    tokens: Tensor  # [N, D]
    shapes: Tensor  # [N, S]
    labels: Tensor  # [N], a class or BACKGROUND
    images: Tensor  # [N], a number for the image that each is from
    is_object: Tensor  # [N], whether it is an object itself, and not a proposal near one
    is_object_centric: Tensor  # [N]

    def only(self, keep: Tensor) -> "Examples":
        return Examples(*(column[keep] for column in self))

    @staticmethod
    def join(parts: Iterable["Examples"]) -> "Examples":
        with torch.autocast("cpu", enabled=False):  # under which `cat` refuses float16
            return Examples(*map(torch.cat, zip(*parts, strict=True)))

    def thinned(self, num_classes: int = 1) -> "Examples":
        """As many as a checkpoint keeps, by a lottery that follows from the rows alone."""
        lottery = (self.tokens[:, :4].double().sum(1) * 1e4).sin().abs().mul(1e4).frac()
        order = lottery.argsort(stable=True)
        labels, by_class = self.labels[order].sort(stable=True)
        rank = torch.arange(len(labels)) - torch.searchsorted(labels, labels)
        most = min(_MAX_OF_A_CLASS, max(_MAX_OF_ALL_CLASSES // num_classes, 1))
        keep = rank < torch.where(labels == BACKGROUND, MAX_BACKGROUND, most)
        return self.only(order[by_class][keep])


def gather(batches: Iterable[Examples], num_classes: int) -> list[Examples]:
    """Thins them as they come, so that any number fits in memory."""
    parts: list[Examples] = []
    for batch in batches:
        parts.append(batch)
        if len(parts) > _BATCHES_AT_ONCE:
            parts = [Examples.join(parts).thinned(num_classes)]
    return parts
