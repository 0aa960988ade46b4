"""The three layers of the fast path, and which of them a stage starts with."""

import logging
from dataclasses import dataclass, field

from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.acceleration.compiling import CompiledRegions
from longtail.acceleration.graphs import Capture, CudaCapture
from longtail.modeling import DetectionModel
from longtail.ops.dispatch import runs_triton

logger = logging.getLogger(__name__)

KERNELS, COMPILED, GRAPHS = "Triton kernels", "compiled regions", "CUDA graphs"

# On an H200, compiling a ResNet-50 step saved 1.5 ms a megapixel. This many repay 150 seconds of
# compiling and of cuDNN's searches. A slower GPU repays them sooner.
BREAK_EVEN_PIXELS = 10**11


@dataclass
class Layers:
    kernels: bool = False
    compiled: CompiledRegions | None = None
    capture: Capture | None = None
    faults: dict[str, str] = field(default_factory=dict)
    """Why each layer that was dropped was dropped."""

    @property
    def names(self) -> list[str]:
        """Of those in use, from the lowest up."""
        layers = {KERNELS: self.kernels, COMPILED: self.compiled, GRAPHS: self.capture}
        return [name for name, layer in layers.items() if layer]

    def drop(self, name: str, fault: str | None) -> None:
        """Stops using a layer, if there is a fault."""
        if fault is None or name not in self.names:
            return
        logger.warning(f"Going on without {name}, which is slower: {fault}.")
        self.faults[name] = fault
        if name == COMPILED:
            self.compiled = None
        elif name == GRAPHS:
            self.capture = None
        else:
            self.kernels = False
            self.drop(GRAPHS, f"they need the {KERNELS}")

    def agree(self) -> None:
        """Drops what any other process has. All processes must call this together."""
        for rank, faults in enumerate(comm.all_gather(dict(self.faults))):
            for name, fault in faults.items():
                self.drop(name, f"in process {rank}, {fault}")


def choose_layers(cfg: CfgNode, model: DetectionModel, steps_left: int) -> Layers:
    """`steps_left` in the whole run decide whether compiling pays."""
    if not (cfg.FAST_PATH and model.has_fast_path and model.device.type == "cuda"):
        return Layers()
    if not runs_triton(model.device):
        logger.warning("The fast path needs Triton and a GPU of compute capability 7.0 or more.")
        return Layers()
    images = steps_left * cfg.SOLVER.IMS_PER_BATCH / comm.get_world_size()
    jitter = cfg.INPUT.SCALE_JITTER
    short_side = min(max(cfg.INPUT.MIN_SIZE_TRAIN), cfg.INPUT.MAX_SIZE_TRAIN) or 800
    pixels = images * (jitter.SIZE**2 if jitter.ENABLED else short_side**2 * 4 / 3)
    compiled = CompiledRegions(model) if pixels > BREAK_EVEN_PIXELS else None
    return Layers(kernels=True, compiled=compiled, capture=CudaCapture())
