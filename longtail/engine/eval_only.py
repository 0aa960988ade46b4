"""Evaluating finished weights, with no training."""

import logging
import os
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.acceleration.device import choose_device
from longtail.checkpoint import run_folder
from longtail.checkpoint.models import adopt_settings, load_model
from longtail.checkpoint.resume import latest_checkpoint
from longtail.checkpoint.weight_files import Weights, from_checkpoint, read_weights
from longtail.config import as_dict, stages_of
from longtail.data.datasets import Dataset, count_classes, open_annotations
from longtail.engine.run_data import check_test_set, open_dataset
from longtail.engine.testing import evaluate
from longtail.errors import UserError
from longtail.structures.classes import Classes

logger = logging.getLogger(__name__)


def eval_only(cfg: CfgNode, resume: bool = False) -> Path:
    """Evaluates MODEL.WEIGHTS, or with `resume` the newest checkpoint in OUTPUT_DIR.

    Returns where the results are: OUTPUT_DIR, or its sub-folder eval if it holds a training run.
    """
    cfg, folder = cfg.clone(), Path(cfg.OUTPUT_DIR).expanduser()
    weights = _weights(cfg, folder, resume)
    adopt_settings(cfg, weights)
    if weights.config and not weights.config["MODEL"]["MASK_ON"]:
        cfg.MODEL.MASK_ON = False  # as a run does when its data has no masks
    stages = dict(stages_of(cfg))
    cfg = stages.get(weights.stage) or list(stages.values())[-1]
    if not cfg.DATASETS.TEST:
        raise UserError("DATASETS.TEST is empty, so --eval-only has nothing to evaluate on.")
    if (folder / run_folder.CONFIG).exists() or run_folder.holds_a_run(folder):
        folder /= "eval"

    with run_folder.writing_to(folder, comm.is_main_process()):
        datasets = [open_dataset(name, cfg.DATASETS.IMAGE_ROOT) for name in cfg.DATASETS.TEST]
        classes = weights.classes or _classes_of_data(cfg, datasets[0])
        for dataset in datasets:
            check_test_set(dataset, classes)
        model = load_model(cfg, weights, classes, choose_device(cfg))
        results = evaluate(model, cfg, datasets, classes, folder)
        if comm.is_main_process():
            run_folder.Description(as_dict(cfg), classes, os.getcwd(), trained=False).write(folder)
            run_folder.write_results(folder, results)
            logger.info(f"The results are in {folder / run_folder.RESULTS}.")
    return folder


def _weights(cfg: CfgNode, folder: Path, resume: bool) -> Weights:
    if resume and (checkpoint := latest_checkpoint(folder)):
        return from_checkpoint(f"the checkpoint in {folder}", checkpoint)
    weights = read_weights(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None
    if not weights or not any("cls_score" in key for key in weights.state):
        given = f"{weights.source} is not a whole detector" if weights else "it is empty"
        raise UserError(
            f"--eval-only needs a trained detector as MODEL.WEIGHTS, such as a run's "
            f"model_final.pth, and {given}."
        )
    return weights


def _classes_of_data(cfg: CfgNode, test: Dataset) -> Classes:
    """For detectron2's checkpoints, which do not name their classes."""
    try:
        if stores := [open_annotations(name)[0] for name in cfg.DATASETS.TRAIN]:
            return count_classes(stores)
    except UserError as error:
        logger.info(f"Taking the classes from {test.name}, as DATASETS.TRAIN is absent: {error}")
    return Classes.uncounted(test.store.categories)
