"""detectron2's FPN, in a form that compiles."""

from detectron2.modeling import FPN
from torch import Tensor

from longtail import ops
from longtail.modeling.backbones.vit import ViTBackbone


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
