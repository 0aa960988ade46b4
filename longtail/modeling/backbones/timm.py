"""A hierarchical timm model, such as a Swin transformer, as the bottom half of an FPN."""

from collections.abc import Sequence
from typing import Any

from detectron2.modeling import Backbone
from torch import Tensor, nn

from longtail.errors import UserError, suggestion

STAGE_NAMES = ("res2", "res3", "res4", "res5")


def timm_model(key: str, name: str, **options: Any) -> Any:
    """With random weights. `key` is the config's key that gave the name."""
    import timm  # slow to import

    check_timm_name(key, name)
    return timm.create_model(name, **options)


def check_timm_name(key: str, name: str) -> None:
    import timm

    if not timm.is_model(name):
        hint = suggestion(name, timm.list_models())
        raise UserError(f"{key} {name!r} is not a timm model.{hint}")


class TimmBackbone(Backbone):
    """Its four stages go by a ResNet's names. Each output gets a layer norm, as in Swin's paper."""

    def __init__(
        self, name: str, out_features: Sequence[str], drop_path: float, freeze_at: int
    ) -> None:
        super().__init__()
        # At its usual 224 pixels, a Swin's last stage would be built with windows that never shift.
        any_size = {"img_size": 896, "strict_img_size": False, "always_partition": True}
        options: dict[str, Any] = any_size if name.startswith("swin") else {}
        self.model = timm_model("MODEL.TIMM.NAME", name, drop_path_rate=drop_path, **options)
        stages = [dict(stage) for stage in self.model.feature_info]
        if [stage["reduction"] for stage in stages] != [4, 8, 16, 32]:
            raise UserError(f"MODEL.TIMM.NAME {name} must have four stages, of strides 4 to 32.")
        self.model.prune_intermediate_layers(len(stages), prune_norm=True, prune_head=True)

        by_name = dict(zip(STAGE_NAMES, stages, strict=True))
        self._out_features = list(out_features)
        self._out_feature_strides = {key: by_name[key]["reduction"] for key in out_features}
        self._out_feature_channels = {key: by_name[key]["num_chs"] for key in out_features}
        channels = self._out_feature_channels.items()
        self.norms = nn.ModuleDict({key: nn.LayerNorm(width) for key, width in channels})
        # As in a ResNet, 1 is the stem, and each further number one more stage.
        frozen = [
            next(self.model.children()),
            *(self.model.get_submodule(s["module"]) for s in stages),
        ]
        for module in frozen[:freeze_at]:
            module.requires_grad_(False)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        stages = self.model.forward_intermediates(images, intermediates_only=True)
        maps = dict(zip(STAGE_NAMES, stages, strict=True))
        return {
            key: norm(maps[key].permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            for key, norm in self.norms.items()
        }
