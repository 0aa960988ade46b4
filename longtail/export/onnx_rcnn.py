"""The R-CNN's ONNX graph.

The layers are the model's own. What joins them is restated for one image, in operators that
ONNX has, because the batched model's Python loops and integer shapes would be traced as constants.
"""

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from longtail import ops
from longtail.export.onnx_graph import Graph, Suppress, without_padding
from longtail.modeling import BoxPredictor
from longtail.torch_private import traced_shape


class RCNNGraph(Graph):
    def detect(self, pixels: Tensor, size: Tensor) -> list[Tensor]:
        model, heads = self.model, self.model.roi_heads
        outputs = model.backbone(pixels)
        maps = [outputs[name] for name in model.levels]
        by_class, scores = self._score(maps, self._propose(maps, size), size)
        if model.refiner:
            best, classes = scores.max(0)
            found = model.refiner.detect(
                model.refiner.views_of(pixels, size[None], maps, model.finest),
                by_class[classes, torch.arange(classes.shape[0])][None],
                best[None],
                lambda refined, *_: self._score(maps, refined[0], size)[1].T[None],
            )
            boxes, classes, scores = without_padding(found)
        else:
            min_score, max_iou, cap = heads.last_predictor.selection
            classes, rois = Suppress.apply(by_class, scores, cap, max_iou, min_score).unbind(1)
            scores, order = _best(scores[classes, rois], cap)
            boxes, classes = by_class[classes[order], rois[order]], classes[order]
        if not heads.mask_head:
            return [boxes, classes, scores]
        # With a spare row, since reshaping cannot tell 0 from "unchanged".
        pooled = self._pool(maps, F.pad(boxes, (0, 0, 0, 1)), heads.mask_pooler)
        masks = heads.mask_head(pooled, F.pad(classes, (0, 1))).sigmoid()[:-1]
        return [boxes, classes, scores, masks]

    def _score(self, maps: list[Tensor], boxes: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """Every class's boxes [classes, RoIs, 4] and scores [classes, RoIs]."""
        heads, by_stage = self.model.roi_heads, []
        for head, predictor in heads.box_stages:
            x = head(self._pool(maps, boxes, heads.box_pooler)).flatten(1)
            by_stage.append(predictor.scores(x))
            by_class = _every_classes_boxes(predictor, x, boxes, size)
            boxes = by_class[by_stage[-1].argmax(1), torch.arange(x.shape[0])]
        return by_class, torch.stack(by_stage).mean(0).T

    def _propose(self, maps: list[Tensor], size: Tensor) -> Tensor:
        rpn, boxes, scores = self.model.proposal_generator, [], []
        for level, anchors in zip(maps, rpn.anchors_by_level(maps), strict=True):
            logits, deltas = (part[0] for part in rpn.dense([level]))
            logits, best = _best(logits, rpn.pre_nms_topk[False])
            moved = _clip(rpn.transform.apply_deltas(deltas[best], anchors[best]), size)
            sides = moved[:, 2:] - moved[:, :2]
            logits = torch.where(sides.min(1).values > rpn.min_size, logits, -torch.inf)
            limits = (rpn.post_nms_topk[False], rpn.nms_threshold, -1e30)
            keep = Suppress.apply(moved[None], logits[None], *limits)[:, 1]
            boxes.append(moved[keep])
            scores.append(logits[keep])
        return torch.cat(boxes)[_best(torch.cat(scores), rpn.post_nms_topk[False])[1]]

    def _pool(self, maps: list[Tensor], boxes: Tensor, pooler: ops.Pooler) -> Tensor:
        levels, rois, parts, rows = pooler.levels(boxes), F.pad(boxes, (1, 0)), [], []
        for level in range(pooler.finest, pooler.coarsest + 1):
            rows.append((levels == level).nonzero()[:, 0])
            features, scale = maps[level - self.model.finest], 2.0**-level
            parts.append(
                torchvision.ops.roi_align(
                    features, rois[rows[-1]], pooler.size, scale, pooler.sampling_ratio, True
                )
            )
        return torch.cat(parts)[torch.cat(rows).argsort()]


def _clip(boxes: Tensor, size: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), size.flip(0).repeat(2).float())


def _best(scores: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
    return scores.topk(traced_shape(scores)[0].clamp(max=max_count))  # type: ignore[arg-type]


def _every_classes_boxes(predictor: BoxPredictor, x: Tensor, boxes: Tensor, size: Tensor) -> Tensor:
    """[classes, RoIs, 4], by the folded regressors."""
    deltas = F.linear(x, **predictor.bbox_pred.fold(predictor.bbox_pred.state_dict()))
    moved = predictor.transform.apply_deltas(deltas, boxes).reshape(-1, predictor.num_classes, 4)
    return _clip(moved, size).transpose(0, 1)
