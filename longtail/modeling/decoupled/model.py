"""The localiser proposes boxes, the refiner tightens them, and the classifier names them.

Only the first two take gradient steps, and they know no classes. Shapes: B images, R boxes in each.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.utils import comm
from torch import Tensor

from longtail import ops
from longtail.distributed import from_all_processes
from longtail.errors import UserError
from longtail.modeling.backbones.frozen_vit import NUM_LAYERS, FrozenViT
from longtail.modeling.decoupled.augmentation import TokenAugmentation
from longtail.modeling.decoupled.calibration import Calibration
from longtail.modeling.decoupled.classifier import ExampleClassifier
from longtail.modeling.decoupled.descriptors import gradient_histograms, pool_tokens
from longtail.modeling.decoupled.examples import BACKGROUND, Examples, gather
from longtail.modeling.decoupled.localizer import Dense, Localizer
from longtail.modeling.decoupled.whitening import Whitening
from longtail.modeling.interface import DetectionModel, Losses
from longtail.modeling.layout import to_channels_last
from longtail.modeling.refiner import Refined, Refiner, Views, select
from longtail.modeling.refiner.network import FINE_CHANNELS
from longtail.modeling.refiner.refiner import CANDIDATES
from longtail.ops.boxes import box_area
from longtail.structures.batch import Batch
from longtail.structures.classes import Classes
from longtail.structures.detections import Detections

_EXAMPLE_PROPOSALS = 25
_FOREGROUND, _BACKGROUND = 0.5, 0.2  # IoUs; a proposal between them is no example


class Seen(NamedTuple):
    """A batch, as far as it is computed before any box is chosen."""

    tokens: Tensor  # [B, h, w, D], of the last block
    dense: Dense
    views: Views


class Located(NamedTuple):
    """What may be objects, before they have classes."""

    boxes: Tensor  # [B, R, 4]
    masks: Tensor | None  # [B, R, M, M]
    confidence: Tensor  # [B, R]
    tokens: Tensor  # [B, R, D], the classifier's two inputs
    shapes: Tensor


@META_ARCH_REGISTRY.register()
class DecoupledDetector(DetectionModel):
    has_fast_path = True
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, cfg: CfgNode, classes: Classes) -> None:
        super().__init__()
        self.backbone = FrozenViT(cfg.MODEL.TIMM.NAME)
        self.whitening = Whitening(NUM_LAYERS, self.backbone.width)
        channels = self.whitening.channels
        self.localizer = Localizer(NUM_LAYERS * channels, self.backbone.stride)
        own = cfg.MODEL.TOKEN_AUGMENTATION
        self.augmentation = TokenAugmentation(
            NUM_LAYERS * channels, self.backbone.stride, own.FLIP, own.ZOOM
        )
        self.refiner = Refiner(cfg, classes, FINE_CHANNELS, NUM_LAYERS, channels, cfg.MODEL.MASK_ON)
        self.classifier = ExampleClassifier(len(classes), self.backbone.width)
        self.register_buffer("pixel_mean", torch.tensor(cfg.MODEL.PIXEL_MEAN), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(cfg.MODEL.PIXEL_STD), persistent=False)
        rpn, self.instance_counts = cfg.MODEL.RPN, classes.instance_counts
        self.candidates = {True: rpn.PRE_NMS_TOPK_TRAIN, False: rpn.PRE_NMS_TOPK_TEST}
        self.nms_threshold, self.num_proposals = rpn.NMS_THRESH, rpn.POST_NMS_TOPK_TEST
        self.min_score = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        self.cap = cfg.TEST.DETECTIONS_PER_IMAGE

    @property
    def size_divisibility(self) -> int:
        return self.backbone.stride

    def place(self, device: torch.device) -> Self:
        to_channels_last(self)
        return self.to(device)

    def pixels(self, batch: Batch) -> Tensor:
        """Normalised, and in whole tokens, which the canvas of a CUDA graph is not."""
        pixels = ops.normalize(batch.images, batch.sizes, self.pixel_mean, self.pixel_std)
        height, width = (side - side % self.backbone.stride for side in pixels.shape[2:])
        return pixels[:, :, :height, :width]

    def see(self, pixels: Tensor, sizes: Tensor) -> Seen:
        tokens = self.backbone(pixels, sizes)
        return Seen(tokens[..., -1, :], *self._dense(self._whitened(tokens, sizes), pixels, sizes))

    def _whitened(self, tokens: Tensor, sizes: Tensor) -> Tensor:
        inside = ops.cells_inside(sizes / self.backbone.stride, tokens.shape[1], tokens.shape[2])
        return self.whitening(tokens).flatten(3) * inside[..., None]

    def _dense(self, whitened: Tensor, pixels: Tensor, sizes: Tensor) -> tuple[Dense, Views]:
        stride, (count, height, width, _) = self.backbone.stride, whitened.shape
        dense = self.localizer(whitened.permute(0, 3, 1, 2), pixels, sizes)
        layers = whitened.reshape(count, height, width, NUM_LAYERS, -1)
        return dense, self.refiner.views(pixels, sizes, (dense.fine, stride / 2), (layers, stride))

    def propose(self, dense: Dense, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return dense.proposals(sizes, self.candidates[self.training], self.nms_threshold, count)

    def describe(self, seen: Seen, refined: Refined) -> tuple[Tensor, Tensor]:
        """The classifier's inputs."""
        sizes, boxes = seen.views.sizes, refined.boxes
        with ops.no_autocast(boxes):
            tokens = pool_tokens(seen.tokens, sizes, self.backbone.stride, boxes, refined)
            return tokens, gradient_histograms(seen.views, boxes)

    def losses(self, batch: Batch) -> Losses:
        pixels = self.pixels(batch)
        whitened = self._whitened(self.backbone(pixels, batch.sizes), batch.sizes)
        whitened, pixels, batch = self.augmentation(whitened, pixels, batch)
        dense, views = self._dense(whitened, pixels, batch.sizes)
        refining = self.refiner.losses(views, *self.propose(dense, batch.sizes, CANDIDATES), batch)
        return self.localizer.losses(dense, batch) | refining

    @torch.no_grad()
    def detect(
        self, batch: Batch, floors: Tensor | None = None, masks: bool = True, min_score: float = 0
    ) -> Detections:
        found = self.detect_in(self.pixels(batch), batch.sizes, floors)
        found = found._replace(valid=found.valid & (found.scores >= min_score))
        return found if masks else found._replace(masks=None)

    def require_classifier(self) -> None:
        if not self.classifier.is_fitted:
            raise UserError(
                "This checkpoint has no classifier yet: that is fitted when a stage is evaluated "
                "or ends. Finish the run with --resume, and use its model_final.pth."
            )

    def detect_in(self, pixels: Tensor, sizes: Tensor, floors: Tensor | None = None) -> Detections:
        self.require_classifier()
        return self.classify(self.locate(pixels, sizes), floors)

    def locate(self, pixels: Tensor, sizes: Tensor) -> Located:
        """The part of detecting that no class has a say in."""
        seen, count = self.see(pixels, sizes), self.num_proposals
        boxes, objectness = self.propose(seen.dense, sizes, count)
        refined, source, valid = self.refiner.refine(
            seen.views, boxes, objectness, objectness > 0, count
        )
        confidence = objectness.gather(1, source) ** 0.125 * refined.confidence() * valid
        masks = refined.masks_in_boxes()
        return Located(refined.boxes, masks, confidence, *self.describe(seen, refined))

    def classify(self, located: Located, floors: Tensor | None = None) -> Detections:
        with ops.no_autocast(located.boxes):
            scores = self.classifier(located.tokens, located.shapes) * located.confidence[..., None]
        found = select(located.boxes, scores, self.min_score, self.cap, floors)
        if (masks := located.masks) is None:
            return found
        chosen = ops.take(masks.flatten(2), found.proposal)
        return found._replace(masks=chosen.reshape(*found.scores.shape, *masks.shape[2:]))

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Batch]) -> None:
        """Weights that were trained before keep their whitening, which their heads expect."""
        if self.whitening.is_fitted:
            return
        calibration = Calibration.measure(
            self.backbone, ((self.pixels(batch), batch) for batch in batches)
        )
        self.whitening.fit(calibration.tokens)
        with ops.no_autocast(self.progress):
            pairs = self.whitening(calibration.mirror_pairs.to(self.device)).flatten(2).cpu()
        self.augmentation.fit(pairs[:, 0], pairs[:, 1])
        self.classifier.centre.copy_(calibration.objects.mean(0))

    @torch.no_grad()
    def fit(self, batches: Iterable[Batch]) -> None:
        count = self.classifier.num_classes
        counts = torch.zeros(count)

        def counted() -> Iterator[Examples]:
            first = comm.get_rank()
            for batch in batches:
                examples = self.examples(batch)
                counts.add_(examples.labels[examples.is_object_centric].bincount(minlength=count))
                yield examples._replace(images=examples.images + first)
                first += len(batch.sizes)

        examples = Examples.join(from_all_processes(gather(counted(), count))).thinned(count)
        counts = sum(comm.all_gather(counts), torch.tensor(self.instance_counts))
        with ops.no_autocast(counts):
            self.classifier.fit(examples, counts)

    @torch.no_grad()
    def examples(self, batch: Batch) -> Examples:
        """Of object-centric images if they are `is_pseudo`, and else of annotated ones.

        An image that does not `localize` may have unlabelled objects, and so gives no background.
        """
        seen = self.see(self.pixels(batch), batch.sizes)
        boxes, objectness = self.propose(seen.dense, batch.sizes, _EXAMPLE_PROPOSALS)
        if batch.is_pseudo.all():
            main = (objectness * box_area(boxes).sqrt()).argmax(1, True)
            refined = self.refiner.once(seen.views, ops.take(boxes, main))
            labels = batch.classes[:, :1]
            keep = is_object = torch.ones_like(labels, dtype=torch.bool)
        else:
            slots, count = batch.boxes.shape[1], boxes.shape[1]
            refined = self.refiner.once(seen.views, torch.cat([batch.boxes, boxes], 1))
            refined = refined._replace(boxes=torch.cat([batch.boxes, refined.boxes[:, slots:]], 1))
            iou, matched, _ = ops.match(refined.boxes, batch.boxes, batch.counts)
            labels = torch.where(iou >= _FOREGROUND, batch.classes.gather(1, matched), BACKGROUND)
            is_object = torch.arange(slots + count, device=iou.device) < batch.counts[:, None]
            is_clear = (iou >= _FOREGROUND) | (iou < _BACKGROUND) & batch.localizes[:, None]
            keep = is_clear & (is_object | F.pad(objectness > 0, (slots, 0)))
        tokens, shapes = self.describe(seen, refined)
        images = torch.arange(len(keep), device=keep.device)[:, None].expand_as(keep)
        columns = tokens, shapes.half(), labels, images, is_object, batch.is_pseudo[images]
        return Examples(*(column[keep].cpu() for column in columns))
