"""Finding where a run stopped, and whether a config may continue it."""

from pathlib import Path

from detectron2.config import CfgNode

from longtail.checkpoint.run_folder import holds_a_run
from longtail.checkpoint.saving import Checkpoint, StageCheckpoints
from longtail.checkpoint.weight_files import from_checkpoint
from longtail.config import flatten, from_dict, stages_of
from longtail.errors import UserError
from longtail.structures.classes import Classes

# Keys that change how a run is computed, watched or tested, and not what it learns.
_FREE = (
    "CUDNN_BENCHMARK",
    "DATALOADER.MAX_BROKEN_SHARE",
    "DATALOADER.NUM_WORKERS",
    "DATASETS.IMAGE_ROOT",
    "DATASETS.TEST",
    "FAST_PATH",
    "MODEL.DEVICE",
    "MODEL.WEIGHTS",
    "OUTPUT_DIR",
    "SOLVER.ACCUMULATE",
    "SOLVER.AMP.",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.KEEP_CHECKPOINTS",
    "TEST.",
)


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """The readable checkpoint that is furthest on, or None if the run saved none."""
    if not holds_a_run(folder):
        return None
    found = [StageCheckpoints(stage).latest() for stage in folder.iterdir() if stage.is_dir()]
    readable = [checkpoint for checkpoint in found if checkpoint and "optimizer" in checkpoint]
    if not readable:
        raise UserError(
            f"No checkpoint in OUTPUT_DIR {folder} can be resumed. Choose a new folder."
        )

    def position(checkpoint: Checkpoint) -> int:
        return list(checkpoint["config"]["STAGES"] or ["train"]).index(checkpoint["stage"])

    return max(readable, key=position)


def check_continues(cfg: CfgNode, classes: Classes, checkpoint: Checkpoint) -> None:
    """Refuses a config under which the steps already taken would have been different.

    So stages that have not begun are free to change, and the current one to grow longer.
    """
    before, now = stages_of(from_dict(checkpoint["config"])), stages_of(cfg)
    begun = [stage.name for stage in before].index(checkpoint["stage"]) + 1
    names = [stage.name for stage in before[:begun]]
    if [stage.name for stage in now[:begun]] != names:
        raise UserError(f"Cannot resume: STAGES must still begin with {', '.join(names)}.")

    changes: dict[str, str] = {}
    for old, new in zip(before[:begun], now, strict=False):
        free: tuple[str, ...] = _FREE
        if old.name == checkpoint["stage"] and _same_so_far(old.cfg, new.cfg, checkpoint["step"]):
            free += ("SOLVER.MAX_ITER", "SOLVER.STEPS")
        if not (old.cfg.INPUT.MOSAIC.SHARE or new.cfg.INPUT.MOSAIC.SHARE):
            free += ("DATASETS.OBJECT_CENTRIC", "INPUT.MOSAIC.", "PSEUDO_LABELS.")
        values = flatten(new.cfg)
        for key, value in flatten(old.cfg).items():
            if values[key] != value and not key.startswith(free) and not key.endswith("_TEST"):
                changes.setdefault(
                    key, f"{key} was {value!r} in stage {old.name}, and is now {values[key]!r}"
                )
    if changes:
        raise UserError(
            f"Cannot resume {cfg.OUTPUT_DIR} with a changed config:\n  "
            + "\n  ".join(changes.values())
            + "\nTo train on from its weights, give them as MODEL.WEIGHTS with a new OUTPUT_DIR."
        )
    if from_checkpoint("", checkpoint).classes != classes:
        raise UserError("Cannot resume: the annotations in DATASETS.TRAIN have changed.")


def _same_so_far(old: CfgNode, new: CfgNode, step: int) -> bool:
    past = [[decay for decay in cfg.SOLVER.STEPS if decay < step] for cfg in (old, new)]
    return past[0] == past[1] and step <= new.SOLVER.MAX_ITER
