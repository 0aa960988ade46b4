"""LORE, localisation by region removal: an object is where erasing makes a classifier lose it.

Shapes: P images, K candidate boxes in each, S pixels a side.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longtail.data.datasets import ImageFiles
from longtail.mosaicos.pseudo_labels.classifier import ImageClassifier

Objects = tuple[np.ndarray, np.ndarray]
"""Boxes, and their classes."""

_IMAGES_AT_ONCE = 8


class Lore:
    def __init__(self, classifier: ImageClassifier, settings: CfgNode) -> None:
        self.classifier, self.max_boxes, self.fill = classifier, settings.MOST_BOXES, settings.FILL
        self.stop_probability, self.stop_ratio = settings.STOP_PROBABILITY, settings.STOP_RATIO

    def select(self, files: ImageFiles, found: Mapping[int, Objects]) -> dict[int, Objects]:
        """Of each image's boxes, which come best first with the image's class, at least one."""
        side, device, chosen = self.classifier.side, self.classifier.device, {}
        with ThreadPoolExecutor() as pool:
            decoded = pool.map(lambda image: files.open(image).pixels((side, side)), found)
            pixels = dict(zip(found, decoded, strict=True))
        for start in range(0, len(found), _IMAGES_AT_ONCE):
            images = list(found)[start : start + _IMAGES_AT_ONCE]
            scales = side / np.tile(files.sizes[:, ::-1], 2)
            boxes = [torch.from_numpy(found[i][0][: self.max_boxes] * scales[i]) for i in images]
            keep = self._choose(
                torch.from_numpy(np.stack([pixels[image] for image in images])).to(device),
                pad_sequence(boxes, batch_first=True).to(device),
                torch.tensor([len(own) for own in boxes], device=device),
                torch.tensor([found[image][1][0] for image in images], device=device),
            )
            for image, row in zip(images, keep.cpu().numpy(), strict=True):
                chosen[image] = found[image][0][row.nonzero()], found[image][1][row.nonzero()]
        return chosen

    @torch.no_grad()
    def _choose(self, images: Tensor, boxes: Tensor, counts: Tensor, labels: Tensor) -> Tensor:
        """[P, K]: which of the first `counts` of `boxes` hold the object of class `labels`."""
        centres = torch.arange(images.shape[1], device=images.device) + 0.5
        x1, y1, x2, y2 = boxes[..., None].unbind(2)
        in_rows, in_columns = (y1 <= centres) & (centres < y2), (x1 <= centres) & (centres < x2)
        covers = in_rows[..., :, None] & in_columns[..., None, :]
        everyone = torch.arange(len(images), device=images.device)

        def belief(rows: Tensor, erased: Tensor) -> tuple[Tensor, Tensor]:
            """The label's probability with `erased` greyed out, and whether it is the likeliest."""
            logits = self.classifier(images[rows].masked_fill(erased[..., None], self.fill))
            own = logits.softmax(1).gather(1, labels[rows, None])[:, 0]
            return own, logits.argmax(1) == labels[rows]

        def erase_until(order: Tensor, most: Tensor, is_lost: Callable[..., Tensor]) -> Tensor:
            """How many boxes go, one after another in `order`, until the label is lost."""
            erased, taken, rows = torch.zeros_like(covers[:, 0]), torch.zeros_like(most), everyone
            while len(rows):
                erased[rows] |= covers[rows, order[rows, taken[rows]]]
                taken[rows] += 1
                lost = is_lost(rows, *belief(rows, erased[rows]))
                rows = rows[~lost & (taken[rows] < most[rows])]
            return taken

        # First in the detector's order, to shortlist boxes that together hold the object.
        slots = torch.arange(boxes.shape[1], device=boxes.device).expand(len(boxes), -1)
        listed = erase_until(slots, counts, lambda _, left, __: left < self.stop_probability)
        # Then in the order of the harm that each does alone.
        rows, columns = (slots < listed[:, None]).nonzero().unbind(1)
        alone = torch.full(slots.shape, torch.inf, device=boxes.device)
        alone[rows, columns] = belief(rows, covers[rows, columns])[0]
        order, whole = alone.argsort(1), belief(everyone, torch.zeros_like(covers[:, 0]))[0]
        taken = erase_until(
            order,
            listed,
            lambda rows, left, leads: ~leads | (1 - left / whole[rows] >= self.stop_ratio),
        )
        return order.argsort(1) < taken[:, None]
