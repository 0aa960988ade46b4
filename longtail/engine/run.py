"""A training run: every stage in order, from the start or from where it stopped."""

import logging
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.acceleration.device import choose_device, choose_precision
from longtail.checkpoint import run_folder
from longtail.checkpoint.models import adopt_settings
from longtail.checkpoint.resume import check_continues, latest_checkpoint
from longtail.checkpoint.saving import FINAL, Checkpoint, save_checkpoint
from longtail.checkpoint.weight_files import Weights, from_checkpoint, read_file, read_weights
from longtail.config import as_dict, stages_of
from longtail.engine.optimizer import auto_length
from longtail.engine.run_data import RunData, check_images, check_test_set
from longtail.engine.stage import StageRun
from longtail.errors import UserError
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.scoring import format_scores

logger = logging.getLogger(__name__)


def train(cfg: CfgNode, resume: bool = False) -> Path:
    """Runs a validated config in its OUTPUT_DIR, which it returns."""
    cfg, folder = cfg.clone(), Path(cfg.OUTPUT_DIR).expanduser()
    if not resume and run_folder.holds_a_run(folder):
        raise UserError(f"OUTPUT_DIR {folder} holds a run. Add --resume, or choose a new folder.")
    with run_folder.writing_to(folder, comm.is_main_process()):
        checkpoint, weights = latest_checkpoint(folder) if resume else None, None
        if checkpoint:
            weights = from_checkpoint(f"the checkpoint in {folder}", checkpoint)
        elif cfg.MODEL.WEIGHTS:
            weights = read_weights(cfg.MODEL.WEIGHTS)
        data = RunData(stages_of(cfg), cfg.DATASETS.TRAIN)
        _settle(cfg, data, weights, checkpoint)
        if checkpoint:
            check_continues(cfg, data.classes, checkpoint)
        stages = _prepare(cfg, data)
        _run(stages, weights, checkpoint, folder)
        if comm.is_main_process():
            _conclude(stages, folder)
    return folder


def _settle(
    cfg: CfgNode, data: RunData, weights: Weights | None, checkpoint: Checkpoint | None
) -> None:
    """Fills in the keys that follow from the weights, from the data and from chance."""
    if weights:
        adopt_settings(cfg, weights)
    if cfg.SEED < 0:
        drawn = comm.all_gather(secrets.randbits(31))[0]
        cfg.SEED = checkpoint["config"]["SEED"] if checkpoint else drawn
    if cfg.SOLVER.MAX_ITER == "auto":
        cfg.SOLVER.MAX_ITER = auto_length(data.classes.num_images, cfg.SOLVER.IMS_PER_BATCH)
    learns_masks = any(data.has_masks(own) for _, own in stages_of(cfg))
    knows_masks = weights is not None and weights.has_masks_for(data.classes)
    if cfg.MODEL.MASK_ON and not (learns_masks or knows_masks):
        logger.warning("The training data has no masks, so the model will find boxes only.")
        cfg.MODEL.MASK_ON = False


def _prepare(cfg: CfgNode, data: RunData) -> list[StageRun]:
    device = choose_device(cfg)
    stages = [StageRun(n, *stage, cfg, data, device) for n, stage in enumerate(stages_of(cfg))]
    for dataset in {test.name: test for stage in stages for test in data.test(stage.cfg)}.values():
        check_test_set(dataset, data.classes)
        if comm.is_main_process():
            check_images(dataset)
    processes = f"{comm.get_world_size()} × " * (comm.get_world_size() > 1)
    precision = str(choose_precision(cfg, device)).removeprefix("torch.")
    logger.info(f"Training on {processes}{device.type} in {precision}, seed {cfg.SEED}.")
    return stages


def _run(
    stages: Sequence[StageRun], weights: Weights | None, resumed: Checkpoint | None, folder: Path
) -> None:
    first = [stage.name for stage in stages].index(resumed["stage"]) if resumed else 0
    for stage in stages[:first]:
        if stage.lacks_results:
            final = from_checkpoint(stage.name, read_file(stage.files.final))
            stage.test(stage.model(final, is_starting=False))

    for number, stage in enumerate(stages[first:], first):
        model, taken = (
            stage.model(weights, is_starting=not resumed),
            resumed["step"] if resumed else 0,
        )
        if number == first and comm.is_main_process():
            config = as_dict(stage.run_cfg)
            run_folder.Description(config, stage.classes, os.getcwd(), trained=True).write(folder)
        if taken < stage.length:
            steps = f"{stage.length:,} steps" + f", resuming after {taken:,}" * bool(taken)
            logger.info(f"Stage {number + 1} of {len(stages)}, {stage.name}: {steps}.")
            if not resumed:
                stage.make_pseudo_labels(weights, stages[max(number - 1, 0)].cfg)
            stage.train(model, resumed, sum(later.length for later in stages[number + 1 :]))
        done = stage.checkpoint(model, stage.length)
        weights, resumed = from_checkpoint(f"stage {stage.name}", done), None
        if stage is stages[-1] and comm.is_main_process():
            save_checkpoint(done, folder / FINAL)
        if stage.lacks_results:
            stage.test(model)


def _conclude(stages: Sequence[StageRun], folder: Path) -> None:
    by_stage = {stage.name: run_folder.read_results(stage.folder) or {} for stage in stages}
    last = stages[-1]
    run_folder.write_results(folder, by_stage[last.name])
    for dataset in last.data.test(last.cfg):
        rows = {name: own[dataset.name] for name, own in by_stage.items() if dataset.name in own}
        protocol = Protocol.allowing(dataset.store, last.cfg.TEST.DETECTIONS_PER_IMAGE)
        logger.info(f"{dataset.name}, {protocol}\n{format_scores(rows, 'stage')}")
    logger.info(f"The model is {folder / FINAL}.")
