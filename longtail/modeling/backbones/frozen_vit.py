"""The tokens of a frozen vision transformer, which depend on nothing but their own image.

Shapes: B images, h × w tokens, L blocks, D channels.
"""

import hashlib
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longtail.feature_cache import active_cache
from longtail.modeling.backbones.attention import fast_attention
from longtail.modeling.backbones.vit import embeddings, plain_vit
from longtail.ops import cells_inside
from longtail.ops.windows import cell_centres

NUM_LAYERS = 3
_VERSION = 2  # raise it when the tokens of the same weights and pixels change


class FrozenViT(nn.Module):
    """Gives the normalised outputs of the blocks at half, three quarters and all of its depth."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.model = name, plain_vit(name).requires_grad_(False).eval()
        self.stride: int = self.model.patch_embed.patch_size[0]
        self.width: int = self.model.embed_dim
        self.layers = [max(len(self.model.blocks) * part // 4 - 1, 0) for part in (2, 3, 4)]
        self._digest = b""
        self.register_load_state_dict_post_hook(_forget_digest)

    def forward(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        """Tokens [B, h, w, L, D] in float16, with zeros for padding.

        `pixels` [B, 3, H, W] are normalised and padded with zeros. `sizes` [B, 2] are the images'.
        """
        grids = (sizes + self.stride - 1) // self.stride
        if torch.jit.is_tracing():
            return self._tokens(pixels, grids)
        height, width = (side // self.stride for side in pixels.shape[2:])
        if not pixels.is_cpu:
            inside = cells_inside(grids, height, width)
            return self._tokens(pixels, grids, inside) * inside[..., None, None]
        # A CPU gains nothing from batches, and reads a file a hundred times faster than this.
        tokens = pixels.new_zeros(
            len(pixels), height, width, NUM_LAYERS, self.width, dtype=torch.half
        )
        for row, (h, w) in enumerate(grids.tolist()):
            own = pixels[row, None, :, : h * self.stride, : w * self.stride]
            own = own.contiguous(memory_format=torch.channels_last)
            compute, cache = partial(self._tokens, own, grids[row, None]), active_cache()
            tokens[row, :h, :w] = cache.get(self._key(own), compute) if cache else compute()
        return tokens

    def _tokens(self, pixels: Tensor, grids: Tensor, inside: Tensor | None = None) -> Tensor:
        vit = self.model
        patches = vit.patch_embed.proj(pixels).permute(0, 2, 3, 1)
        count, height, width, _ = patches.shape
        extra, positions = embeddings(vit)
        down = _bicubic(positions.shape[2], grids[:, 0], height)
        across = _bicubic(positions.shape[3], grids[:, 1], width)
        rows = down @ positions[0].permute(1, 2, 0).flatten(1)
        patches = patches + across[:, None] @ rows.reshape(count, height, -1, self.width)

        x = vit.norm_pre(torch.cat([extra.expand(count, -1, -1), patches.flatten(1, 2)], 1))
        prefix, outputs, mask = vit.num_prefix_tokens, [], None
        if inside is not None:
            mask = F.pad(inside.flatten(1), (prefix, 0), value=True)[:, None, None]
        with fast_attention(x):
            for block in vit.blocks:
                outputs.append(x := block(x, attn_mask=mask))
        tokens = torch.stack([vit.norm(outputs[layer])[:, prefix:] for layer in self.layers], 2)
        return tokens.reshape(count, height, width, NUM_LAYERS, self.width).half()

    def _key(self, pixels: Tensor) -> str:
        """A digest of all that an image's tokens depend on."""
        if not self._digest:
            weights = hashlib.sha256(repr((_VERSION, self.name, torch.__version__)).encode())
            for value in self.state_dict().values():
                weights.update(value.contiguous().numpy().data)
            self._digest = weights.digest()
        key = hashlib.sha256(self._digest)
        key.update(repr((pixels.shape, torch.is_autocast_enabled("cpu"))).encode())
        key.update(pixels.permute(0, 2, 3, 1).numpy().data)
        return key.hexdigest()


def _forget_digest(backbone: FrozenViT, _: object) -> None:
    backbone._digest = b""


def _bicubic(source: int, lengths: Tensor, padded: int) -> Tensor:
    """Matrices [B, padded, source] that resample to `lengths` [B], with antialiasing as in timm."""
    step = (source / lengths.float())[:, None, None]
    own, theirs = (cell_centres(n, lengths.device) for n in (padded, source))
    d = ((own[:, None] * step).clamp(max=source) - theirs).abs() / step.clamp(min=1)
    weights = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (d - 1) * (d - 2) ** 2)
    weights = weights * (d < 2)
    return weights / weights.sum(2, keepdim=True)
