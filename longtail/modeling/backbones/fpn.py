"""Building the backbone: detectron2's ResNet and FPN, with fewer passes over the feature maps."""

from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import FPN, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor, nn

from longtail import ops
from longtail.modeling.backbones.timm import TimmBackbone
from longtail.modeling.backbones.vit import ViTBackbone

_FROM_TIMM = {"build_timm_fpn_backbone": TimmBackbone, "build_vit_pyramid_backbone": ViTBackbone}


class FoldedConv2d(Conv2d):
    """A convolution whose norm, of fixed statistics, scales its weights and not its output."""

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight = self.weight * scale[:, None, None, None]
        x = self._conv_forward(x, weight, norm.bias - norm.running_mean * scale)
        return x if self.activation is None else self.activation(x)


class FeaturePyramidNetwork(FPN):
    """The FPN with its top-down half as a function of its own, so that it compiles by itself.

    On a plain ViT it is a simple feature pyramid: no level is added to the next.
    """

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.top_down(self.bottom_up(images))

    def top_down(self, stages: dict[str, Tensor]) -> dict[str, Tensor]:
        maps: list[Tensor] = []
        coarser = None
        layers = zip(self.in_features[::-1], self.lateral_convs, self.output_convs, strict=True)
        for name, lateral, output in layers:
            x = lateral(stages[name])
            if coarser is not None and not isinstance(self.bottom_up, ViTBackbone):
                x = x + ops.upsample_twice(coarser)
                x = x / 2 if self._fuse_type == "avg" else x
            coarser = x
            maps.insert(0, output(x))
        maps.append(maps[-1][:, :, ::2, ::2].clone())  # max pooling or a view breaks the compiler
        return dict(zip(self._out_features, maps, strict=True))


def build_backbone(cfg: CfgNode) -> FeaturePyramidNetwork:
    model, fpn = cfg.MODEL, cfg.MODEL.FPN
    if kind := _FROM_TIMM.get(model.BACKBONE.NAME):
        bottom_up = kind(
            model.TIMM.NAME, fpn.IN_FEATURES, model.TIMM.DROP_PATH, model.BACKBONE.FREEZE_AT
        )
    else:
        bottom_up = build_resnet_backbone(cfg, ShapeSpec(channels=3))
    backbone = FeaturePyramidNetwork(
        bottom_up=bottom_up,
        in_features=fpn.IN_FEATURES,
        out_channels=fpn.OUT_CHANNELS,
        norm=fpn.NORM,
        top_block=LastLevelMaxPool(),
        fuse_type=fpn.FUSE_TYPE,
    )
    for module in list(backbone.modules()):
        if isinstance(module, Conv2d) and isinstance(module.norm, FrozenBatchNorm2d):
            module.__class__ = FoldedConv2d
            if model.RESNETS.TRAIN_AFFINE and module.weight.requires_grad:
                # It is never called, so its statistics stay fixed while its scale and shift learn.
                module.norm = nn.BatchNorm2d(module.out_channels)
    return backbone
