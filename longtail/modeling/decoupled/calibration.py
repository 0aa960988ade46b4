"""A sample of the training images' tokens, for what is fitted before training.

Shapes: N rows, L blocks, D channels.
"""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import torch
from detectron2.utils import comm
from torch import Tensor

from longtail import ops
from longtail.distributed import from_all_processes
from longtail.modeling.backbones.frozen_vit import FrozenViT
from longtail.modeling.decoupled.descriptors import pool_tokens
from longtail.structures.batch import Batch

_IMAGES, _TOKENS_AN_IMAGE = 200, 150
_MIRRORED_IMAGES, _PAIRS_AN_IMAGE = 20, 800


class Calibration(NamedTuple):
    """On the CPU."""

    tokens: Tensor  # [N, L, D]
    mirror_pairs: Tensor  # [N, 2, L, D], one patch's tokens in an image and in its mirror image
    objects: Tensor  # [N, D], pooled from the last block

    @staticmethod
    def measure(backbone: FrozenViT, batches: Iterable[tuple[Tensor, Batch]]) -> "Calibration":
        """From the first few of this process's batches, each with its normalised pixels."""
        samples, pairs, objects = list[Tensor](), list[Tensor](), list[Tensor]()
        stride, processes = backbone.stride, comm.get_world_size()
        images = (
            (pixels[row, None], batch.select(slice(row, row + 1)))
            for pixels, batch in batches
            for row in range(len(pixels))
        )
        for pixels, image in islice(images, -(-_IMAGES // processes)):
            tokens = backbone(pixels, image.sizes).float()
            samples.append(_some_of(tokens, _TOKENS_AN_IMAGE))
            if len(pairs) * processes < _MIRRORED_IMAGES:
                mirrored = backbone(pixels.flip(3), image.sizes).float().flip(2)
                pairs.append(_some_of(torch.stack([tokens, mirrored], 3), _PAIRS_AN_IMAGE))
            with ops.no_autocast(tokens):
                pooled = pool_tokens(tokens[..., -1, :], image.sizes, stride, image.boxes)
            objects.append(pooled[0, : int(image.counts)].cpu())
        return Calibration(
            *(torch.cat(from_all_processes(own)) for own in (samples, pairs, objects))
        )


def _some_of(tokens: Tensor, count: int) -> Tensor:
    rows = tokens.flatten(0, 2)
    return rows[torch.randperm(len(rows))[:count]].cpu()
