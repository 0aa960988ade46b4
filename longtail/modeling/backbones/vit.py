"""A plain vision transformer, with the rescaling layers of a simple feature pyramid.

Li et al., "Exploring Plain Vision Transformer Backbones for Object Detection", make every level
from the last map alone. Attention here is global in every block, as it was in pre-training.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling import Backbone
from torch import Tensor, nn

from longtail.errors import UserError
from longtail.modeling.backbones.attention import fast_attention
from longtail.modeling.backbones.timm import STAGE_NAMES, timm_model

STRIDE = 16


class ViTBackbone(Backbone):
    """Its outputs have the names and strides of a ResNet's stages."""

    def __init__(
        self, name: str, out_features: Sequence[str], drop_path: float, freeze_at: int
    ) -> None:
        super().__init__()
        self.model = vit = plain_vit(name, drop_path)

        width = vit.embed_dim
        layers = {
            "res2": (nn.Sequential(_doubling(width), nn.GELU(), _doubling(width // 2)), width // 4),
            "res3": (_doubling(width), width // 2),
            "res4": (nn.Identity(), width),
            "res5": (nn.MaxPool2d(2), width),
        }
        self._out_features = list(out_features)
        self._out_feature_strides = {key: 4 << STAGE_NAMES.index(key) for key in out_features}
        self._out_feature_channels = {key: layers[key][1] for key in out_features}
        self.rescale = nn.ModuleDict({key: layers[key][0] for key in out_features})

        # As in a ResNet, 1 is the stem, and each further number a quarter of the rest.
        if freeze_at:
            vit.requires_grad_(False)
            vit.blocks[len(vit.blocks) * (freeze_at - 1) // 4 :].requires_grad_(True)
            vit.norm.requires_grad_(freeze_at < 5)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        vit = self.model
        if (patch := vit.patch_embed.patch_size[0]) != STRIDE:
            images = F.interpolate(images, scale_factor=patch / STRIDE, mode="bilinear")
        patches = vit.patch_embed.proj(images)
        count, _, height, width = patches.shape
        extra, grid = embeddings(vit)
        patches = patches + F.interpolate(grid, (height, width), mode="bicubic")
        tokens = torch.cat([extra.expand(count, -1, -1), patches.flatten(2).transpose(1, 2)], 1)
        with fast_attention(tokens):
            tokens = vit.norm(vit.blocks(vit.norm_pre(tokens)))[:, vit.num_prefix_tokens :]
        last = tokens.reshape(count, height, width, -1).permute(0, 3, 1, 2)
        return {key: layer(last) for key, layer in self.rescale.items()}


def plain_vit(name: str, drop_path: float = 0.0) -> Any:
    """timm's model, with random weights and no classifier."""
    vit = timm_model("MODEL.TIMM.NAME", name, drop_path_rate=drop_path, num_classes=0)
    kinds = type(vit).__name__, type(getattr(vit, "patch_embed", None)).__name__
    if kinds != ("VisionTransformer", "PatchEmbed") or vit.pos_embed is None:
        raise UserError(f"MODEL.TIMM.NAME {name} is not a plain vision transformer.")
    vit.attn_pool = vit.fc_norm = None  # only its classifier used them
    return vit


def embeddings(vit: Any) -> tuple[Tensor, Tensor]:
    """The tokens that go before the patches, and the map of the patches' positions."""
    placed = 0 if vit.no_embed_class else vit.num_prefix_tokens
    own = [token for token in (vit.cls_token, vit.reg_token) if token is not None]
    extra = torch.cat([vit.pos_embed[:, :0], *own], 1)
    grid = vit.pos_embed[:, placed:].reshape(1, *vit.patch_embed.grid_size, -1)
    return extra + vit.pos_embed[:, :placed] if placed else extra, grid.permute(0, 3, 1, 2)


def _doubling(channels: int) -> nn.Module:
    return nn.ConvTranspose2d(channels, channels // 2, 2, stride=2)
