"""The refiner's layers: a small U-Net on a window round each box.

Each side of the box is a distribution over the window's rows or columns, as in "Side-Aware Boundary
Localization" (Wang et al., 2020). Shapes: B images, R boxes in each, maps of h × w cells.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longtail import ops
from longtail.modeling.blocks import Residual, conv_block, merged
from longtail.ops import windows

WINDOW = 1.6  # times the box
CROP, BINS = 16, 32  # the side of a window's features, and of its pixels and outputs
FINE_CHANNELS = 32
_TOKEN_CHANNELS, _PIXEL_CHANNELS, _HIDDEN = 16, 24, 96


class Views(NamedTuple):
    """What the refiner sees of a batch. All is zero in the padding."""

    pixels: Tensor  # [B, 4, H, W], normalised colours and whether the pixel is in the image
    sizes: Tensor  # [B, 2]
    fine: Tensor  # [B, h, w, FINE_CHANNELS]
    fine_stride: float
    tokens: Tensor  # [B, h, w, C], a coarser map that tells objects apart
    directions: Tensor  # [B, h, w, L, D], unit vectors from the image's mean, in each of L layers
    token_stride: float


class Refined(NamedTuple):
    boxes: Tensor  # [B, R, 4]
    windows: Tensor  # [B, R, 4]
    sides: Tensor  # [B, R, 4, BINS], log-probabilities across the window
    quality: Tensor  # [B, R], the logit of `quality_target` of the box's IoU
    masks: Tensor | None  # [B, R, BINS, BINS], logits in the window
    mask_quality: Tensor | None

    def confidence(self) -> Tensor:
        """How well it has outlined an object, from 0 to 1."""
        box = self.quality.sigmoid()
        return box * (box if self.mask_quality is None else self.mask_quality.sigmoid()).sqrt()

    def masks_in_boxes(self) -> Tensor | None:
        """Probabilities [B, R, BINS, BINS]."""
        if self.masks is None:
            return None
        origin, span = origin_and_span(self.windows)
        boxes = ((self.boxes - origin) / span * BINS).clamp(0, BINS)
        with ops.no_autocast(boxes):
            return windows.crop_own_maps(self.masks[:, :, None], boxes, BINS)[:, :, 0].sigmoid()


def quality_target(iou: Tensor) -> Tensor:
    """About the share of AP's ten thresholds that an IoU passes."""
    return ((iou - 0.4) / 0.55).clamp(0, 1)


def origin_and_span(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Corners and sides, as x, y, x, y."""
    corner = boxes[..., :2]
    return corner.repeat(1, 1, 2), (boxes[..., 2:] - corner).repeat(1, 1, 2)


class RefinerNetwork(nn.Module):
    def __init__(self, fine_channels: int, layers: int, layer_channels: int, masks: bool) -> None:
        super().__init__()
        is_narrow = fine_channels == FINE_CHANNELS
        self.fine_input = nn.Identity() if is_narrow else nn.Linear(fine_channels, FINE_CHANNELS)
        self.token_input = nn.Linear(layers * layer_channels, _TOKEN_CHANNELS)
        self.pixel_input = nn.Sequential(
            conv_block(4, _PIXEL_CHANNELS, 4, stride=2),
            conv_block(_PIXEL_CHANNELS, _PIXEL_CHANNELS),
        )
        inputs = FINE_CHANNELS + _TOKEN_CHANNELS + layers + 2 + _PIXEL_CHANNELS
        self.down1 = nn.Sequential(conv_block(inputs, 32, 1), Residual(32))
        self.down2 = nn.Sequential(conv_block(32, 64, stride=2), Residual(64))
        self.down3 = nn.Sequential(conv_block(64, 96, stride=2), Residual(96))
        self.up3 = nn.Conv2d(96, 64, 1)
        self.up2 = nn.Sequential(Residual(64), nn.Conv2d(64, 32, 1))
        self.up1 = nn.Sequential(Residual(32), Residual(32))
        self.side_maps = nn.Conv2d(32, 4 * 4, 1)
        self.summary = nn.Sequential(nn.Linear(96 + 32 + 10, _HIDDEN), nn.ReLU())
        self.quality = nn.Linear(_HIDDEN, 1)
        self.mask_head = _MaskHead() if masks else None

    def views(
        self,
        pixels: Tensor,
        sizes: Tensor,
        fine: tuple[Tensor, float],
        tokens: tuple[Tensor, float],
    ) -> Views:
        """`fine` is a map [B, C, h, w] and `tokens` are [B, h, w, L, D], each with its stride."""

        def inside(maps: Tensor, stride: float) -> Tensor:
            return ops.cells_inside(sizes / stride, maps.shape[1], maps.shape[2])[..., None]

        fine_map, (layers, stride) = self.fine_input(fine[0].permute(0, 2, 3, 1)), tokens
        in_image = inside(layers, stride)
        fixed, share = layers.detach().float(), in_image[..., None].float()
        mean = (fixed * share).sum((1, 2), keepdim=True) / share.sum((1, 2), keepdim=True)
        is_pixel = ops.cells_inside(sizes, pixels.shape[2], pixels.shape[3])[:, None]
        return Views(
            torch.cat([pixels, is_pixel.float()], 1),
            sizes,
            fine_map * inside(fine_map, fine[1]),
            fine[1],
            self.token_input(layers.flatten(3)) * in_image,
            F.normalize(fixed - mean, dim=-1) * share,
            stride,
        )

    def forward(self, views: Views, boxes: Tensor) -> Refined:
        """The refined boxes may reach beyond their images."""
        window = windows.grown(boxes, WINDOW)
        first = self.down1(self._crops(views, boxes, window))
        second = self.down2(first)
        third = self.down3(second)
        last = self.up1(merged(first, self.up2(merged(second, self.up3(third)))))

        maps = F.pixel_shuffle(self.side_maps(last), 2).float().contiguous().unbind(1)
        # The left and right sides' maps are pooled down their columns, and the others' across.
        sides = torch.stack([side.logsumexp(1 + n % 2) for n, side in enumerate(maps)], 1)
        sides = sides.log_softmax(-1)
        chances = sides.exp()
        places = (chances * windows.bin_centres(BINS, boxes.device)).sum(-1)
        origin, span = origin_and_span(window)

        entropy, peak = -(chances * sides).sum(-1).detach(), chances.amax(-1).detach()
        size = (windows.box_sides(boxes).flatten(0, 1) / 16).log()
        evidence = [third.mean((2, 3)), last.mean((2, 3)), entropy - 2, peak * 4, size]
        summary = self.summary(torch.cat([part.float() for part in evidence], 1))
        count, masks, mask_quality = boxes.shape[0], None, None
        if self.mask_head is not None:
            masks, mask_quality = self.mask_head(last, summary)
            masks = masks.reshape(count, -1, BINS, BINS)
            mask_quality = mask_quality.reshape(count, -1)
        return Refined(
            origin + places.reshape(count, -1, 4) * span,
            window,
            sides.reshape(count, -1, 4, BINS),
            self.quality(summary).float().reshape(count, -1),
            masks,
            mask_quality,
        )

    def _crops(self, views: Views, boxes: Tensor, window: Tensor) -> Tensor:
        """The U-Net's input [B × R, C, CROP, CROP]."""
        in_tokens = window / views.token_stride
        fine = windows.crop_map(views.fine, window / views.fine_stride, CROP)
        tokens = windows.crop_map(views.tokens, in_tokens, CROP)
        likeness = _likeness(views.directions, boxes / views.token_stride)
        likeness = windows.crop_own_maps(4 * likeness, in_tokens, CROP).permute(0, 1, 3, 4, 2)
        at = windows.bin_centres(CROP, boxes.device).to(fine.dtype) * 4 - 2
        places = torch.stack(torch.broadcast_tensors(at[:, None], at), -1)
        places = places.expand(boxes.shape[0], boxes.shape[1], -1, -1, -1)
        features = torch.cat([fine, tokens, likeness, places], -1).flatten(0, 1)

        pixels = F.avg_pool2d(windows.crop_pixels(views.pixels, window, 2 * BINS), 2)
        pixels = self.pixel_input(pixels.contiguous(memory_format=torch.channels_last))
        return torch.cat([features.permute(0, 3, 1, 2), pixels], 1)


def _likeness(directions: Tensor, boxes: Tensor) -> Tensor:
    """Each token's cosine [B, R, L, h, w] with the middle of each box, which is in cells."""
    count, height, width, layers, channels = directions.shape
    tokens = directions.flatten(1, 2)
    middles = windows.gaussians(boxes, height, width, 0.2).flatten(2) @ tokens.flatten(2)
    middles = F.normalize(middles.reshape(count, -1, layers, channels), dim=-1)
    cosines = middles.transpose(1, 2) @ tokens.permute(0, 2, 3, 1)
    return cosines.transpose(1, 2).reshape(count, -1, layers, height, width)


class _MaskHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Conv2d(32, 4, 1)
        self.quality = nn.Linear(_HIDDEN + 1, 1)

    def forward(self, features: Tensor, summary: Tensor) -> tuple[Tensor, Tensor]:
        logits = F.pixel_shuffle(self.logits(features), 2)[:, 0].float()
        chances = logits.detach().sigmoid()
        certainty = (chances * (chances > 0.5)).sum((1, 2)) / (chances.sum((1, 2)) + 1)
        evidence = torch.cat([summary.float(), certainty[:, None] * 8 - 4], 1)
        return logits, self.quality(evidence).float()
