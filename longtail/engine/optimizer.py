"""The optimiser, its schedule, and gradient clipping."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver.build import get_default_optimizer_params
from torch import nn

from longtail.engine.muon import Muon, suits_muon


def auto_length(num_images: int, batch_size: int) -> int:
    """Steps for a dataset of any size. A smaller one needs fewer steps, but more passes.

    At 16 images a step, 100,000 images get LVIS's usual 180,000, and 1,400 get about 6,000.
    """
    return max(round(180_000 * (num_images / 100_000) ** 0.8 * 16 / batch_size / 100) * 100, 1000)


@dataclass(frozen=True)
class Schedule:
    """detectron2's schedules as a function of the step, so that they need no saved state.

    A warm-up longer than the stage keeps its slope, and is cut short.
    """

    length: int
    cosine_end: float | None
    decay_steps: tuple[int, ...]
    gamma: float
    warmup_steps: int
    warmup_factor: float
    linear_warmup: bool

    @classmethod
    def from_config(cls, solver: CfgNode) -> "Schedule":
        is_cosine = solver.LR_SCHEDULER_NAME == "WarmupCosineLR"
        return cls(
            solver.MAX_ITER,
            solver.BASE_LR_END / (solver.BASE_LR or 1) if is_cosine else None,
            solver.STEPS,
            solver.GAMMA,
            solver.WARMUP_ITERS,
            solver.WARMUP_FACTOR,
            solver.WARMUP_METHOD == "linear",
        )

    def __call__(self, step: int) -> float:
        """What the base rate is multiplied by."""
        if step >= self.warmup_steps:
            return self._decayed(step)
        done = step / self.warmup_steps if self.linear_warmup else 0
        return self.warmup_factor * (1 - done) + self._decayed(self.warmup_steps) * done

    def _decayed(self, step: int) -> float:
        if self.cosine_end is None:
            return self.gamma ** bisect_right(self.decay_steps, step)
        height = (1 + math.cos(math.pi * min(step / self.length, 1))) / 2
        return self.cosine_end + (1 - self.cosine_end) * height


class Optimizer:
    """Everything between the backward pass and the next forward pass."""

    def __init__(self, solver: CfgNode, model: nn.Module, precision: torch.dtype) -> None:
        groups = get_default_optimizer_params(
            model,
            base_lr=solver.BASE_LR,
            weight_decay_norm=solver.WEIGHT_DECAY_NORM,
            bias_lr_factor=solver.BIAS_LR_FACTOR,
            weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
            overrides={"relative_position_bias_table": {"weight_decay": 0.0}},  # as Swin trains
        )
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        common = {"lr": solver.BASE_LR, "weight_decay": solver.WEIGHT_DECAY, "fused": True}
        self.inner: torch.optim.Optimizer
        self.muon: Muon | None = None
        if solver.OPTIMIZER == "Muon":  # with AdamW for what it does not suit
            hidden = [p for p in self.parameters if suits_muon(p)]
            self.muon = Muon(
                [{"params": hidden}], solver.BASE_LR, solver.MOMENTUM, solver.WEIGHT_DECAY
            )
            for group in groups:
                group["params"] = [p for p in group["params"] if not suits_muon(p)]
        if solver.OPTIMIZER != "SGD":
            self.inner = torch.optim.AdamW(groups, betas=(solver.MOMENTUM, 0.999), **common)
        else:
            self.inner = torch.optim.SGD(
                groups, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, **common
            )
            # The fused form leaves these unset if the scaler skips the first step.
            for parameter in self.parameters if solver.MOMENTUM else ():
                self.inner.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self._optimizers = [self.inner, self.muon] if self.muon else [self.inner]
        self.base_rates = [group["lr"] for each in self._optimizers for group in each.param_groups]
        self.base_rate, self.schedule = solver.BASE_LR, Schedule.from_config(solver)
        self.scaler = torch.amp.GradScaler(enabled=precision == torch.float16)
        self.clipping = solver.CLIP_GRADIENTS

    def step(self, step: int) -> None:
        groups = [group for each in self._optimizers for group in each.param_groups]
        for group, rate in zip(groups, self.base_rates, strict=True):
            group["lr"] = rate * self.schedule(step)
        if self.clipping.ENABLED:
            for optimizer in self._optimizers:
                self.scaler.unscale_(optimizer)
            self._clip(self.clipping.CLIP_TYPE, self.clipping.CLIP_VALUE, self.clipping.NORM_TYPE)
        for optimizer in self._optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()

    def _clip(self, kind: str, limit: float, norm_type: float) -> None:
        if kind == "value":
            nn.utils.clip_grad_value_(self.parameters, limit)
            return
        together = [self.parameters] if kind == "global_norm" else [[p] for p in self.parameters]
        for parameters in together:
            nn.utils.clip_grad_norm_(parameters, limit, norm_type)

    def state_dict(self) -> dict[str, Any]:
        state = {"optimizer": self.inner.state_dict(), "scaler": self.scaler.state_dict()}
        return state | ({"muon": self.muon.state_dict()} if self.muon else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state["optimizer"])
        if self.muon:
            self.muon.load_state_dict(state["muon"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
