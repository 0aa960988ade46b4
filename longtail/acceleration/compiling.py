"""Compiling the parts of a model where pointwise work can be fused, from outside the model."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from detectron2.layers import CNNBlockBase
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from torch import nn

from longtail import torch_private
from longtail.acceleration.comparing import compare, describe, without_history
from longtail.files import cache_folder
from longtail.modeling import BoxPredictor, LongTailRCNN
from longtail.modeling.backbones.fpn import FeaturePyramidNetwork
from longtail.modeling.rcnn.mask_head import MaskHead
from longtail.modeling.rcnn.rpn import BatchedRPN

# Block by block, equal blocks compile once. A timm backbone is left out: a Swin's windows take
# minutes to trace with symbolic sizes, and are traced again for new shapes. The RPN's losses are
# left out too: in half precision, another rounding flips signs of their L1 gradient.
_METHODS: dict[type, tuple[str, ...]] = {
    LongTailRCNN: ("normalize",),
    CNNBlockBase: ("forward",),
    FeaturePyramidNetwork: ("top_down",),
    BatchedRPN: ("dense",),
    FastRCNNConvFCHead: ("forward",),
    BoxPredictor: ("batch_losses",),
    MaskHead: ("loss",),
}
# Its shapes never change, and symbolic ones would leave 64-bit divisions in its largest kernels.
_FIXED_SHAPES = (MaskHead,)


class _Region(NamedTuple):
    name: str
    module: nn.Module
    method: str
    plain: Callable[..., Any]
    compiled: Callable[..., Any]


class CompiledRegions:
    """Compiled forms of a model's methods. Sizes are symbolic, so one form serves every shape."""

    def __init__(self, model: nn.Module, backend: Any = "inductor") -> None:
        self._model, self._backend = model, backend

    @cached_property
    def _regions(self) -> list[_Region]:
        # torch's own choice is a temporary folder, which a new job or a reboot empties.
        variable = "TORCHINDUCTOR_CACHE_DIR"
        if os.environ.get(variable) in (None, torch_private.default_compile_cache()):
            os.environ[variable] = str(cache_folder() / "compiled")
        torch.compiler.reset()  # or the forms of earlier stages would use up the limit on forms
        regions = []
        for name, module in self._model.named_modules():
            is_dynamic = not isinstance(module, _FIXED_SHAPES)
            for method in next((v for k, v in _METHODS.items() if isinstance(module, k)), ()):
                plain = getattr(module, method)
                compiled = torch.compile(plain, dynamic=is_dynamic, backend=self._backend)
                title = f"{name or 'model'}.{method}"
                regions.append(_Region(title, module, method, plain, compiled))
        return regions

    def fault(self, run: Callable[[], object]) -> str | None:
        """Compiles each region as `run` reaches it. Returns why one cannot be trusted, or None."""
        faults: list[str] = []

        def checked(region: _Region, *arguments: Any) -> Any:
            if not faults:
                try:
                    compare(region.compiled, region.plain, arguments, region.module)
                except Exception as error:
                    faults.append(f"{region.name}: {describe(error)}")
            return without_history(region.plain(*arguments))

        with self._replacing(lambda region: partial(checked, region)):
            run()
        return faults[0] if faults else None

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The model uses the forms that were checked. Inputs that none fits take the plain form."""
        only_checked = torch.compiler.set_stance("eager_on_recompile")
        with only_checked, self._replacing(lambda region: region.compiled):
            yield

    @contextmanager
    def _replacing(self, form: Callable[[_Region], Callable[..., Any]]) -> Iterator[None]:
        regions = self._regions
        for region in regions:
            setattr(region.module, region.method, form(region))
        try:
            with torch_private.compiler_settings():
                yield
        finally:
            for region in regions:
                delattr(region.module, region.method)
