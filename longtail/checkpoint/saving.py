"""Checkpoints: what they hold, and how a stage keeps them."""

import logging
from pathlib import Path
from typing import Any

import msgspec
import torch
from detectron2.config import CfgNode
from torch import nn

from longtail.checkpoint.run_folder import unused_path
from longtail.checkpoint.weight_files import FINAL, FORMAT_VERSION, NewerFormat, read_file
from longtail.config import as_dict
from longtail.errors import UserError
from longtail.outputs import Outputs
from longtail.structures.classes import Classes

logger = logging.getLogger(__name__)

BEST = "model_best.pth"
Checkpoint = dict[str, Any]


def make_checkpoint(
    model: nn.Module, cfg: CfgNode, classes: Classes, stage: str, step: int
) -> Checkpoint:
    """All but the optimiser's state.

    The data order, the random numbers and the learning rate are functions of the config's seed,
    the stage and the step, so these three are their whole state.
    """
    return {
        "longtail_format": FORMAT_VERSION,
        "model": dict(model.state_dict()),
        "config": as_dict(cfg),
        "classes": msgspec.to_builtins(classes),
        "stage": stage,
        "step": step,
    }


def save_checkpoint(checkpoint: Checkpoint, outputs: Outputs, path: Path) -> None:
    if not torch.stack([value.sum().isfinite() for value in checkpoint["model"].values()]).all():
        raise UserError(
            f"Stage {checkpoint['stage']} diverged by step {checkpoint['step']}: its weights are "
            "not finite, and were not saved. Lower SOLVER.BASE_LR or set SOLVER.CLIP_GRADIENTS."
        )
    try:
        with outputs.write(path) as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in the second
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise UserError(
            f"Cannot save {path}: {getattr(cause, 'strerror', cause)}. The earlier checkpoints "
            "are intact, and --resume will continue from the last."
        ) from error


class StageCheckpoints:
    def __init__(self, folder: Path) -> None:
        self.folder, self.final = folder, folder / FINAL

    def numbered(self, step: int) -> Path:
        return self.folder / f"model_{step:07d}.pth"

    def _periodic(self) -> list[Path]:
        return sorted(self.folder.glob(f"model_{'[0-9]' * 7}.pth"), reverse=True)

    def newest_first(self) -> list[Path]:
        return [self.final] * self.final.exists() + self._periodic()

    def latest(self) -> Checkpoint | None:
        """The newest one that can be read."""
        for path in self.newest_first():
            try:
                return read_file(path)
            except NewerFormat:
                raise
            except UserError as error:
                logger.warning(f"{error} Going back to the checkpoint before it.")
        return None

    def reopen(self, outputs: Outputs, step: int) -> None:
        """Prepares to train on from `step`, setting aside the files that claim to be later."""
        for path in self.folder.glob(".longtail-*.pth.partial"):  # left by a kill during a save
            path.unlink()
        was_resumed_from_final = step and not self.numbered(step).exists()
        if was_resumed_from_final and self.final.exists():
            outputs.move_in(self.final, self.numbered(step))
        for path in self.newest_first():
            if path > self.numbered(step):
                path.rename(unused_path(path.with_suffix(".damaged")))

    def save(self, checkpoint: Checkpoint, outputs: Outputs, is_final: bool, keep: int) -> None:
        path = self.final if is_final else self.numbered(checkpoint["step"])
        save_checkpoint(checkpoint, outputs, path)
        for old in self.newest_first()[keep:]:
            outputs.remove(old)
