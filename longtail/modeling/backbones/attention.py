"""Attention for a CPU that computes in bf16."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def fast_attention(x: Tensor) -> AbstractContextManager[Any]:
    """For a transformer that reads `x`."""
    return _HeadByHead() if x.is_cpu and torch.is_autocast_enabled("cpu") else nullcontext()


class _HeadByHead(TorchFunctionMode):
    """On AMD's cores, torch's fused kernel is no faster in bf16 than in float32.

    Plain products are, and one head's weights stay in the processor's cache.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention or not _is_plain(*args, **kwargs):
            return func(*args, **kwargs)
        queries, keys, values = args
        scaled = queries * queries.shape[-1] ** -0.5
        heads = [
            (query @ key.T).softmax(-1) @ value
            for image in zip(scaled, keys, values, strict=True)
            for query, key, value in zip(*image, strict=True)
        ]
        return torch.stack(heads).reshape(values.shape)


def _is_plain(queries: Tensor, *_: Tensor, attn_mask: Tensor | None = None, **options: Any) -> bool:
    """A gradient would keep every head's weights in memory."""
    return attn_mask is None and not any(options.values()) and not queries.requires_grad
