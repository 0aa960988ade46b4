"""Every use of torch's private APIs.

They are imported on use. If a release of torch drops one that a layer of the fast path needs,
that layer fails its check and is left out.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor


def has_bf16_instructions() -> bool:
    """Of the CPU. Without them, bf16 is emulated and slower than float32."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def traced_shape(tensor: Tensor) -> Tensor:
    """The shape as a tensor, which an ONNX export keeps symbolic."""
    return torch._shape_as_tensor(tensor)


def default_compile_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


@contextmanager
def compiler_settings() -> Iterator[None]:
    import torch._dynamo
    import torch._functorch.config
    import torch._inductor.config
    import torch.fx.experimental._config

    settings: dict[Any, dict[str, Any]] = {
        torch._dynamo.config: {"recompile_limit": 64, "specialize_float": True},
        # Two sizes that are equal in the first batch need not be in the next.
        torch.fx.experimental._config: {"use_duck_shape": False},
        # The backward pass runs outside autocast, as it does in the plain form.
        torch._functorch.config: {"backward_pass_autocast": "off"},
        # The same random numbers as the plain form draws.
        torch._inductor.config: {"fallback_random": True},
    }
    with ExitStack() as stack:
        for config, values in settings.items():
            stack.enter_context(config.patch(values))
        yield


def end_failed_capture(pool: Any) -> None:
    """After a broken capture, the allocator goes on treating the stream as capturing, and
    keeps the graph's memory.
    """
    with suppress(RuntimeError, AttributeError):  # most failures leave nothing to end
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)


def operators_called(function: Callable[[], object]) -> set[str]:
    """Their qualified names, such as "aten::add" or "c10d::allreduce_"."""
    from torch.utils._python_dispatch import TorchDispatchMode

    names = set()

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            names.add(operator.name())
            return operator(*args, **(kwargs or {}))

    with Listing():
        function()
    return names
