"""The layer that turns an RoI's features into class logits."""

from collections.abc import Iterator

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from longtail.config import add_check, add_keys
from longtail.modeling.sharing import unit
from longtail.registry import find

CLASSIFIER_REGISTRY = Registry("CLASSIFIER")
CLASSIFIER_REGISTRY.__doc__ = """Modules from features [..., in_features] to [..., num_logits].

Each is built as `kind(cfg, in_features, num_logits, initial_bias)`. The loss sets the last two.
"""
_KEY = "MODEL.ROI_BOX_HEAD.CLASSIFIER.NAME"

add_keys({_KEY: "Linear", "MODEL.ROI_BOX_HEAD.COSINE_SCALE": 0.0})


@CLASSIFIER_REGISTRY.register()
class Linear(nn.Linear):
    """detectron2's classifier. With a COSINE_SCALE, it compares directions only."""

    def __init__(
        self, cfg: CfgNode, in_features: int, num_logits: int, initial_bias: float
    ) -> None:
        super().__init__(in_features, num_logits)
        nn.init.normal_(self.weight, std=0.01)
        nn.init.constant_(self.bias, initial_bias)
        self.cosine_scale = cfg.MODEL.ROI_BOX_HEAD.COSINE_SCALE

    def forward(self, x: Tensor) -> Tensor:
        if self.cosine_scale:
            return F.linear(unit(x) * self.cosine_scale, unit(self.weight), self.bias)
        return super().forward(x)


def build_classifier(
    cfg: CfgNode, in_features: int, num_logits: int, initial_bias: float
) -> nn.Module:
    return _classifier_class(cfg)(cfg, in_features, num_logits, initial_bias)


def _classifier_class(cfg: CfgNode) -> type:
    return find(CLASSIFIER_REGISTRY, cfg.MODEL.ROI_BOX_HEAD.CLASSIFIER.NAME, _KEY)


@add_check
def _check(cfg: CfgNode) -> Iterator[str]:
    if not issubclass(_classifier_class(cfg), Linear) and cfg.MODEL.ROI_BOX_HEAD.COSINE_SCALE:
        yield f"MODEL.ROI_BOX_HEAD.COSINE_SCALE must be 0 unless {_KEY} is Linear."
