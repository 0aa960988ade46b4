"""Which RPN and RoI heads a config names, and whether the batched model can have them."""

from detectron2.config import CfgNode
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY, ROI_HEADS_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads

from longtail.modeling.rcnn.cascade import BatchedCascadeHeads
from longtail.modeling.rcnn.roi_heads import BatchedROIHeads
from longtail.modeling.rcnn.rpn import BatchedRPN
from longtail.registry import find

_BATCHED_FORMS = {
    RPN: BatchedRPN,
    StandardROIHeads: BatchedROIHeads,
    CascadeROIHeads: BatchedCascadeHeads,
}


def rpn_class(cfg: CfgNode) -> type:
    name = cfg.MODEL.PROPOSAL_GENERATOR.NAME
    kind = find(PROPOSAL_GENERATOR_REGISTRY, name, "MODEL.PROPOSAL_GENERATOR.NAME")
    return _BATCHED_FORMS.get(kind, kind)


def roi_heads_class(cfg: CfgNode) -> type:
    kind = find(ROI_HEADS_REGISTRY, cfg.MODEL.ROI_HEADS.NAME, "MODEL.ROI_HEADS.NAME")
    return _BATCHED_FORMS.get(kind, kind)


def unbatched_keys(cfg: CfgNode) -> list[str]:
    """The keys that name a component which only detectron2's own `GeneralizedRCNN` can have."""
    model = cfg.MODEL
    is_batched = {
        "MODEL.PROPOSAL_GENERATOR.NAME": issubclass(rpn_class(cfg), BatchedRPN),
        "MODEL.ROI_HEADS.NAME": issubclass(roi_heads_class(cfg), BatchedROIHeads),
        "MODEL.ANCHOR_GENERATOR.NAME": model.ANCHOR_GENERATOR.NAME == "DefaultAnchorGenerator",
        "MODEL.RPN.HEAD_NAME": model.RPN.HEAD_NAME == "StandardRPNHead",
        "MODEL.ROI_MASK_HEAD.NAME": model.ROI_MASK_HEAD.NAME == "MaskRCNNConvUpsampleHead",
    }
    return [key for key, holds in is_batched.items() if not holds]
