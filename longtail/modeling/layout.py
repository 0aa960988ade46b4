"""How tensors lie in memory. The batched model keeps its maps channels-last, which is faster."""

from typing import Any

import torch
from torch import Tensor, nn

# oneDNN's weight gradient for a strided 1×1 convolution overruns a buffer if the input is
# channels-last and narrower than one vector register.
_MIN_SAFE_CHANNELS = 16


def keep_contiguous(module: nn.Module) -> nn.Module:
    """For a module written against detectron2, whose tensors are contiguous and can be `view`ed."""
    module.register_forward_pre_hook(_contiguous_input)
    module.stays_contiguous = True  # type: ignore[assignment]
    return module


def to_channels_last(model: nn.Module) -> None:
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for module in model.modules():
        if getattr(module, "stays_contiguous", False):
            module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        elif _is_narrow_and_strided(module):
            module.register_forward_pre_hook(_subsampled_input)
            module.input_stride, module.stride = module.stride, (1, 1)  # type: ignore[assignment]


def _is_narrow_and_strided(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Conv2d)
        and (module.kernel_size, module.padding) == ((1, 1), (0, 0))
        and max(module.stride) > 1
        and module.in_channels // module.groups < _MIN_SAFE_CHANNELS
    )


def _contiguous_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()


def _subsampled_input(conv: Any, inputs: tuple[Tensor]) -> Tensor:
    down, across = conv.input_stride
    return inputs[0][:, :, ::down, ::across]
