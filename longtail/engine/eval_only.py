"""Evaluating finished weights, with no training."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.acceleration.device import choose_device
from longtail.checkpoint import run_folder
from longtail.checkpoint.models import adopt_settings, load_model
from longtail.checkpoint.provenance import Evaluation
from longtail.checkpoint.resume import latest_checkpoint
from longtail.checkpoint.weight_files import Weights, from_checkpoint, read_weights
from longtail.config import as_dict, editable_copy, from_dict, stages_of
from longtail.data.datasets import Dataset, count_classes, load_dataset, open_annotations
from longtail.engine.data_checks import check_test_set, find_overlap
from longtail.engine.evaluator import Evaluator
from longtail.engine.input_size import adopt_sizes
from longtail.engine.run_data import choose_splits, fit_caps_to, open_dataset
from longtail.errors import UserError
from longtail.structures.classes import Classes

logger = logging.getLogger(__name__)


def evaluation_folder(folder: Path) -> Path:
    """OUTPUT_DIR, or its sub-folder eval if it holds a training run."""
    holds_a_run = (folder / run_folder.CONFIG).exists() or run_folder.any_checkpoint(folder)
    return folder / "eval" if holds_a_run else folder


def eval_only(cfg: CfgNode, resume: bool = False) -> Path:
    """Evaluates MODEL.WEIGHTS, or with `resume` the newest checkpoint in OUTPUT_DIR.

    Returns the folder that the results are in.
    """
    cfg, folder = editable_copy(cfg), evaluation_folder(Path(cfg.OUTPUT_DIR).expanduser())
    weights = _weights(cfg, resume)
    adopt_settings(cfg, weights)
    if weights.config:
        adopt_sizes(cfg, weights.config)
        cfg.MODEL.MASK_ON &= weights.config["MODEL"]["MASK_ON"]  # its data may have had no masks
    choose_splits(cfg, "TEST")
    with suppress(UserError):  # the training data is not needed
        choose_splits(cfg, "TRAIN")
    stages = dict(stages_of(cfg))
    cfg = stages.get(weights.stage) or list(stages.values())[-1]
    if not cfg.DATASETS.TEST:
        raise UserError("DATASETS.TEST is empty, so --eval-only has nothing to evaluate on.")

    with run_folder.writing_to(folder, is_writer := comm.is_main_process()) as outputs:
        datasets = [open_dataset(name, cfg.DATASETS.IMAGE_ROOT) for name in cfg.DATASETS.TEST]
        classes = weights.classes or _classes_of_data(cfg, datasets[0])
        for dataset in datasets:
            check_test_set(dataset, classes)
        trained_on = _training_sets(cfg, weights)
        fit_caps_to(cfg, trained_on + datasets)
        paths = [dataset.paths for dataset in trained_on]
        overlaps = [find_overlap(paths, dataset) for dataset in datasets] if is_writer else []
        evaluator = Evaluator(cfg, datasets, classes, outputs, overlaps)
        if is_writer:
            outputs.check([folder / run_folder.DESCRIPTION, *evaluator.files(folder)])
        model = load_model(cfg, weights, classes, choose_device(cfg))
        if not evaluator.is_saved(weights, folder) and is_writer and Evaluation.read(folder):
            logger.info(f"The earlier results are now in {run_folder.set_aside(outputs)}.")
        evaluation = evaluator(model, weights, folder)
        if is_writer:
            run_folder.Description(as_dict(cfg), classes, os.getcwd(), trained=False).write(outputs)
            evaluation.write(outputs, folder)
            logger.info(f"The results of {weights.source} are in {folder / run_folder.RESULTS}.")
    return folder


def _weights(cfg: CfgNode, resume: bool) -> Weights:
    folder = Path(cfg.OUTPUT_DIR).expanduser()
    if resume and (checkpoint := latest_checkpoint(folder)):
        weights = from_checkpoint(f"the newest checkpoint in {folder}", checkpoint)
        # A stage's checkpoints are saved before it is evaluated, and so hold no thresholds.
        evaluation = Evaluation.read(folder / weights.stage)
        return replace(weights, thresholds=evaluation.thresholds if evaluation else None)
    given = read_weights(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None
    if not given or not (given.config or any("cls_score" in key for key in given.state)):
        problem = f"{given.source} is not a whole detector" if given else "it is empty"
        raise UserError(
            f"--eval-only needs a trained detector as MODEL.WEIGHTS, such as a run's "
            f"model_final.pth, and {problem}."
        )
    return given


def _training_sets(cfg: CfgNode, weights: Weights) -> list[Dataset]:
    """Those that the checkpoint names, if they are still there, or else the config's."""
    candidates = [[cfg]]
    if weights.config:
        stages = stages_of(from_dict(weights.config))
        begun = [stage.name for stage in stages].index(weights.stage) + 1
        candidates.insert(0, [stage.cfg for stage in stages[:begun]])
    for configs in candidates:
        names = {(name, c.DATASETS.IMAGE_ROOT): None for c in configs for name in c.DATASETS.TRAIN}
        with suppress(UserError):
            if datasets := [load_dataset(*name) for name in names]:
                return datasets
    logger.info("The training images are not here, so overlap with them is not checked.")
    return []


def _classes_of_data(cfg: CfgNode, test: Dataset) -> Classes:
    """For detectron2's checkpoints, which do not name their classes."""
    try:
        data = cfg.DATASETS
        if stores := [open_annotations(name, data.IMAGE_ROOT)[0] for name in data.TRAIN]:
            return count_classes(stores)
    except UserError as error:
        logger.info(f"Taking the classes from {test.name}, as DATASETS.TRAIN is absent: {error}")
    return Classes.uncounted(test.store.categories)
