"""Which device to compute on, and in what precision."""

import os
from contextlib import AbstractContextManager

import torch
from detectron2.config import CfgNode

from longtail import ops
from longtail.errors import UserError


def choose_device(cfg: CfgNode) -> torch.device:
    name = cfg.MODEL.DEVICE
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0) + int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        present = f"this machine has {torch.cuda.device_count()} GPUs"
        raise UserError(f"MODEL.DEVICE {name} and --num-gpus ask for GPU {index}, and {present}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_precision(cfg: CfgNode, device: torch.device) -> torch.dtype:
    """The fastest type that the device has instructions for."""
    if not (cfg.SOLVER.AMP.ENABLED and cfg.FAST_PATH):
        return torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def choose_ops(cfg: CfgNode) -> AbstractContextManager[None]:
    return ops.use_kernels(None if cfg.FAST_PATH else False)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype != torch.float32
    # A CUDA graph must record each cast of a weight, and not reuse an earlier one.
    return torch.autocast(device.type, dtype if mixed else None, mixed, cache_enabled=False)
