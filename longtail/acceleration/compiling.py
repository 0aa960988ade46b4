"""Compiling the parts of a model where pointwise work can be fused, from outside the model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from detectron2.layers import CNNBlockBase
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from torch import nn

from longtail.files import cache_folder
from longtail.modeling import BoxPredictor, LongTailRCNN
from longtail.modeling.backbones.fpn import FeaturePyramidNetwork
from longtail.modeling.rcnn.mask_head import MaskHead
from longtail.modeling.rcnn.rpn import BatchedRPN

# On an H200, compiling a ResNet-50 step saved 1.5 ms a megapixel. This many repay 150 seconds of
# compiling and of cuDNN's searches. A slower GPU repays them sooner.
BREAK_EVEN_PIXELS = 10**11

# Block by block, equal blocks compile once, and each block's gradients are on their way to the
# other processes while the next block's are computed. A timm backbone is left out: a Swin's
# windows take minutes to trace with symbolic sizes, and are traced again for new shapes.
_REGIONS: dict[type, tuple[str, ...]] = {
    LongTailRCNN: ("normalize",),
    CNNBlockBase: ("forward",),
    FeaturePyramidNetwork: ("top_down",),
    BatchedRPN: ("dense", "losses"),
    FastRCNNConvFCHead: ("forward",),
    BoxPredictor: ("batch_losses",),
    MaskHead: ("loss",),
}


class Compiled:
    """Compiled forms of a model's methods. Sizes are symbolic, so one form serves every shape."""

    def __init__(self, model: nn.Module, backend: str = "inductor") -> None:
        from torch._inductor.runtime.cache_dir_utils import default_cache_dir

        # torch's own choice is a temporary folder, which a new job or a reboot empties.
        if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "compiled")
        self._forms = [
            (module, name, torch.compile(getattr(module, name), dynamic=True, backend=backend))
            for module in model.modules()
            for name in _regions_of(module)
        ]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The model uses the compiled forms meanwhile, and is plain again afterwards."""
        import torch.fx.experimental._config as shapes

        for module, name, form in self._forms:
            setattr(module, name, form)
        dynamo = {"recompile_limit": 64, "specialize_float": True, "optimize_ddp": False}
        dynamo["suppress_errors"] = True  # a region that fails to compile runs as it is, and warns
        try:
            with torch._dynamo.config.patch(dynamo), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
                yield
        finally:
            for module, name, _ in self._forms:
                delattr(module, name)


def _regions_of(module: nn.Module) -> tuple[str, ...]:
    return next((names for kind, names in _REGIONS.items() if isinstance(module, kind)), ())
