"""The mask head, which predicts one class's mask for each RoI, and not every class's."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import Conv2d, get_norm
from fvcore.nn.weight_init import c2_msra_fill
from torch import Tensor, nn

from longtail.config import add_keys
from longtail.modeling.sharing import SharedLinear, Sharing
from longtail.ops import masked_mean
from longtail.structures.classes import Classes

add_keys({"MODEL.ROI_MASK_HEAD.COSINE_SCALE": 0.0})


class MaskHead(nn.Module):
    """Has the parameters of detectron2's `MaskRCNNConvUpsampleHead`."""

    @configurable
    def __init__(
        self,
        *,
        channels: Sequence[int],
        norm: str,
        classes: Classes,
        sharing: Sharing,
        cosine_scale: float,
    ) -> None:
        """`channels` are those of the input, of each convolution, and of the upsampling."""
        super().__init__()
        self.convs = [
            Conv2d(before, after, 3, padding=1, bias=not norm, norm=get_norm(norm, after))
            for before, after in pairwise(channels[:-1])
        ]
        for number, conv in enumerate(self.convs, 1):
            self.add_module(f"mask_fcn{number}", conv)
        self.deconv = nn.ConvTranspose2d(channels[-2], channels[-1], 2, stride=2)
        for layer in (*self.convs, self.deconv):
            c2_msra_fill(layer)
        self.predictor = SharedLinear((channels[-1], 1, 1), 1, classes, sharing, cosine_scale)

    @classmethod
    def from_config(cls, cfg: CfgNode, in_channels: int, classes: Classes) -> dict[str, Any]:
        head = cfg.MODEL.ROI_MASK_HEAD
        return {
            "channels": [in_channels] + [head.CONV_DIM] * (head.NUM_CONV + 1),
            "norm": head.NORM,
            "classes": classes,
            "sharing": Sharing.from_config(head.SHARING, head.CLS_AGNOSTIC_MASK),
            "cosine_scale": head.COSINE_SCALE,
        }

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        """Logits [R, 2S, 2S] of `classes` [R], from features [R, C, S, S]."""
        for conv in self.convs:
            x = conv(x).relu_()
        # The upsampling's windows do not overlap: it is one matrix product, four pixels wide.
        count, side, channels = x.shape[0], x.shape[-1], self.deconv.out_channels
        weight = self.deconv.weight.permute(2, 3, 1, 0).flatten(0, 2)
        assert self.deconv.bias is not None
        x = F.linear(x.permute(0, 2, 3, 1).flatten(0, 2), weight, self.deconv.bias.repeat(4))
        logits = self.predictor(x.relu_().view(count, 4 * side * side, channels), classes)
        logits = logits.view(count, side, side, 2, 2).transpose(2, 3)
        return logits.reshape(count, 2 * side, 2 * side).float()

    def loss(self, x: Tensor, classes: Tensor, targets: Tensor, valid: Tensor) -> Tensor:
        errors = F.binary_cross_entropy_with_logits(
            self(x, classes), targets.float(), reduction="none"
        )
        return masked_mean(errors.mean((1, 2)), valid)
