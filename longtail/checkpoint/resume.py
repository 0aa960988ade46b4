"""Finding where a run stopped, and whether a config and its data may continue it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from longtail.checkpoint.run_folder import any_checkpoint
from longtail.checkpoint.saving import Checkpoint, StageCheckpoints
from longtail.config import Stage, flatten, from_dict, stages_of
from longtail.errors import UserError, some
from longtail.structures.classes import Classes

DataDigests = Mapping[str, Mapping[str, str]]
"""By stage, and then by the config key that names the data."""

# Keys that change how a run is computed, watched or tested, and not what it learns.
_FREE = (
    "CUDNN_BENCHMARK",
    "DATALOADER.MAX_BROKEN_SHARE",
    "DATALOADER.NUM_WORKERS",
    "DATASETS.IMAGE_ROOT",
    "DATASETS.TEST",
    "FAST_PATH",
    "INPUT.MOSAIC.OPTIONAL",
    "MODEL.DEVICE",
    "MODEL.WEIGHTS",
    "OUTPUT_DIR",
    "SOLVER.ACCUMULATE",
    "SOLVER.AMP.",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.KEEP_CHECKPOINTS",
    "TEST.",
)
_OF_MOSAICS = ("INPUT.MOSAIC.", "PSEUDO_LABELS.")
_OF_IMAGES = ("DATASETS.OBJECT_CENTRIC", "DATASETS.OBJECT_CENTRIC_EXCLUDE")
_START_ANEW = "To train on from its weights, give them as MODEL.WEIGHTS with a new OUTPUT_DIR."


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """The readable checkpoint that is furthest on, or None if the run saved none."""
    if not (example := any_checkpoint(folder)):
        return None
    found = [StageCheckpoints(stage).latest() for stage in folder.iterdir() if stage.is_dir()]
    readable = [checkpoint for checkpoint in found if checkpoint and "optimizer" in checkpoint]
    if not readable:
        raise UserError(
            f"OUTPUT_DIR {folder} has {example}, and no checkpoint that can be resumed. "
            "Choose a new folder."
        )

    def position(checkpoint: Checkpoint) -> int:
        return list(checkpoint["config"]["STAGES"] or ["train"]).index(checkpoint["stage"])

    return max(readable, key=position)


def check_continues(cfg: CfgNode, digests: DataDigests, checkpoint: Checkpoint) -> None:
    """Refuses a config or data under which the steps already taken would have been different.

    So stages that have not begun are free to change, and the current one to grow longer.
    """
    saved_cfg = from_dict(checkpoint["config"])
    before, now = stages_of(saved_cfg), stages_of(cfg)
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
            free += _OF_MOSAICS if new.cfg.INPUT.OBJECT_CENTRIC_SIZE else _OF_MOSAICS + _OF_IMAGES
        if "data" in checkpoint:
            free += _keys_of_same_data(new, checkpoint["data"][old.name], digests[new.name])
        elif old.cfg.DATASETS.TRAIN == saved_cfg.DATASETS.TRAIN:
            free += ("DATASETS.TRAIN",)  # which `check_same_counts` judges
        values = flatten(new.cfg)
        for key, value in flatten(old.cfg).items():
            if not (_is_free(key, free) or _is_same(key, value, values[key])):
                changes.setdefault(
                    key, f"{key} was {value!r} in stage {old.name}, and is now {values[key]!r}"
                )
    if changes:
        raise UserError(
            f"Cannot resume {cfg.OUTPUT_DIR} with a changed config:\n  "
            + "\n  ".join(changes.values())
            + f"\n`longtail train {cfg.OUTPUT_DIR} --resume` continues it with its own config."
            + f"\n{_START_ANEW}"
        )


def _keys_of_same_data(
    stage: Stage, saved: Mapping[str, str], now: Mapping[str, str]
) -> tuple[str, ...]:
    """The keys that may be spelled anew, since they name the same data."""
    for key in saved.keys() & now.keys():
        # Damaged object-centric images may be deleted from their folder in the middle of a run.
        if saved[key] != now[key] and key != "DATASETS.OBJECT_CENTRIC":
            value = flatten(stage.cfg)[key]
            raise UserError(
                f"Cannot resume: the annotations in {key} "
                f"({value if isinstance(value, str) else some(value)}) have changed since stage "
                f"{stage.name} trained on them. {_START_ANEW}"
            )
    return tuple(key for key in saved if saved[key] == now.get(key))


def _is_free(key: str, free: tuple[str, ...]) -> bool:
    sections = tuple(name for name in free if name.endswith("."))
    return key in free or key.startswith(sections) or key.endswith("_TEST")


def _is_same(key: str, old: Any, new: Any) -> bool:
    if key in ("DATASETS.TRAIN", "DATASETS.OBJECT_CENTRIC"):
        old, new = ([os.path.realpath(name) for name in names] for names in (old, new))
    return old == new


def _same_so_far(old: CfgNode, new: CfgNode, step: int) -> bool:
    past = [[decay for decay in cfg.SOLVER.STEPS if decay < step] for cfg in (old, new)]
    return past[0] == past[1] and step <= new.SOLVER.MAX_ITER


def check_same_classes(saved: Classes, classes: Classes) -> None:
    if changed := sorted(set(saved.names) ^ set(classes.names)):
        raise UserError(
            f"Cannot resume: the classes in DATASETS.TRAIN have changed ({some(changed)}). "
            f"{_START_ANEW}"
        )


def check_same_counts(saved: Classes, classes: Classes, was_repaired: bool) -> None:
    """For checkpoints of the first release, which know their annotations by class statistics alone.

    That release repaired less, so the statistics of a file that needs repairs can differ a little.
    """
    order = [classes.names.index(name) for name in saved.names]
    for column in ("image_counts", "instance_counts", "mean_scales"):
        then, now = np.array(getattr(saved, column)), np.array(getattr(classes, column))[order]
        if np.abs(now - then).sum() > then.sum() * (0.05 if was_repaired else 1e-9):
            raise UserError(
                f"Cannot resume: the annotations in DATASETS.TRAIN have changed. {_START_ANEW}"
            )
