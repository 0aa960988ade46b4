"""A training run: every stage in order, from the start or from where it stopped."""

import logging
import math
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventWriter

from longtail.acceleration.device import choose_device, choose_precision, uses_gpus
from longtail.checkpoint import resume as resuming
from longtail.checkpoint import run_folder
from longtail.checkpoint.models import adopt_settings
from longtail.checkpoint.provenance import Evaluation, format_results
from longtail.checkpoint.saving import BEST, Checkpoint, save_checkpoint
from longtail.checkpoint.weight_files import (
    FINAL,
    Weights,
    from_checkpoint,
    read_file,
    read_weights,
)
from longtail.config import as_dict, editable_copy, stages_of
from longtail.config.stages import drop_optional_mosaics
from longtail.engine.data_checks import (
    check_object_centric_images,
    check_test_images,
    check_test_set,
)
from longtail.engine.evaluator import Evaluator
from longtail.engine.fitting import Fitting
from longtail.engine.input_size import adopt_sizes, fit_sizes
from longtail.engine.optimizer import auto_length
from longtail.engine.run_data import RunData, choose_splits, fit_caps_to, uses_object_centric
from longtail.engine.stage import StageRun
from longtail.engine.writers import Writers, writing_events
from longtail.errors import UserError
from longtail.outputs import Outputs

logger = logging.getLogger(__name__)


def run_stages(cfg: CfgNode, resume: bool, writers: Sequence[EventWriter]) -> None:
    """Runs a validated config in its OUTPUT_DIR."""
    cfg, folder = editable_copy(cfg), Path(cfg.OUTPUT_DIR).expanduser()
    with (
        run_folder.writing_to(folder, comm.is_main_process()) as outputs,
        writing_events(writers) as events,
    ):
        if not resume:  # under the lock, as another run may have just ended here
            refuse_used_folder(folder)
        checkpoint, weights = resuming.latest_checkpoint(folder) if resume else None, None
        if comm.is_main_process():
            _check_outputs(outputs, is_resumed=bool(checkpoint))
        if checkpoint:
            weights = from_checkpoint(f"the checkpoint in {folder}", checkpoint)
        elif cfg.MODEL.WEIGHTS:
            weights = read_weights(cfg.MODEL.WEIGHTS)
        drop_optional_mosaics(cfg)
        choose_splits(cfg, "TRAIN")
        choose_splits(cfg, "TEST")
        data = RunData(stages_of(cfg), cfg.DATASETS.TRAIN)
        if checkpoint and weights and weights.classes:
            resuming.check_same_classes(weights.classes, data.classes)
            if "data" not in checkpoint:
                resuming.check_same_counts(weights.classes, data.classes, data.was_repaired)
            data.classes = weights.classes  # in their order, which the optimiser's state has too
        _resolve(cfg, data, weights, checkpoint)
        if checkpoint:
            resuming.check_continues(cfg, data.digests, checkpoint)
        stages = _make_stages(cfg, data, outputs, events)
        first = [stage.name for stage in stages].index(checkpoint["stage"]) if checkpoint else 0
        for stage in stages[first:]:
            stage.prepare()
        if comm.is_main_process():
            _check_before_training(stages, first)
        final = _run(stages, first, weights, checkpoint)
        if comm.is_main_process():
            _conclude(stages, final)


def refuse_used_folder(folder: Path) -> None:
    if checkpoint := run_folder.any_checkpoint(folder):
        raise UserError(
            f"OUTPUT_DIR {folder} holds a run: it has {checkpoint}. Add --resume, or choose a new "
            "folder."
        )


def _check_outputs(outputs: Outputs, is_resumed: bool) -> None:
    names = [run_folder.DESCRIPTION, run_folder.RESULTS, run_folder.PROVENANCE, FINAL]
    if not is_resumed:  # a run's config may be edited to resume it with
        names.append(run_folder.CONFIG)
    outputs.check(outputs.folder / name for name in names)


def _resolve(
    cfg: CfgNode, data: RunData, weights: Weights | None, checkpoint: Checkpoint | None
) -> None:
    """Resolves pixel normalisation, SEED, MASK_ON, the caps and all that is auto."""
    if weights:
        adopt_settings(cfg, weights)
    if cfg.SEED < 0:
        drawn = comm.all_gather(secrets.randbits(31))[0]
        cfg.SEED = checkpoint["config"]["SEED"] if checkpoint else drawn
    if cfg.SOLVER.MAX_ITER == "auto":
        solver = cfg.SOLVER
        steps = auto_length(data.classes.num_images, solver.IMS_PER_BATCH)
        solver.MAX_ITER = max(math.ceil(steps * solver.AUTO_ITER_FACTOR), solver.AUTO_ITER_MIN)
    if checkpoint:
        adopt_sizes(cfg, checkpoint["config"])
    fit_sizes(cfg, data.train(stages_of(cfg)[0].cfg), uses_gpus(cfg))
    stages = [stage.cfg for stage in stages_of(cfg)]
    knows_masks = weights is not None and weights.has_masks_for(data.classes)
    if cfg.MODEL.MASK_ON and not (knows_masks or any(map(data.has_masks, stages))):
        logger.warning("The training data has no masks, so the model will find boxes only.")
        cfg.MODEL.MASK_ON = False
    fit_caps_to(cfg, [dataset for own in stages for dataset in data.train(own) + data.test(own)])
    cfg.freeze()


def _resolve_losses(cfg: CfgNode, data: RunData) -> None:
    """Leaves out of a stage the losses that its data cannot train, and freezes its `cfg`."""
    if cfg.INPUT.MOSAIC.SHARE == 1 and cfg.INPUT.MOSAIC.TEACH == "classifier":
        cfg.MODEL.LOSSES = ("cls",)
    if not data.has_masks(cfg):
        cfg.MODEL.LOSSES = tuple(name for name in cfg.MODEL.LOSSES if name != "mask")
    cfg.freeze()


def _make_stages(cfg: CfgNode, data: RunData, outputs: Outputs, writers: Writers) -> list[StageRun]:
    device, stages = choose_device(cfg), list[StageRun]()
    for number, (name, own) in enumerate(stages_of(cfg)):
        _resolve_losses(own, data)
        overlaps = data.overlaps(number) if comm.is_main_process() else []
        evaluator = Evaluator(
            own, data.test(own), data.classes, outputs, overlaps, chooses_thresholds=True
        )
        own_writers = writers.after(sum(stage.length for stage in stages))
        stages.append(StageRun(number, name, own, cfg, data, device, evaluator, own_writers))
        for dataset in evaluator.datasets:
            check_test_set(dataset, data.classes)
    processes = f"{comm.get_world_size()} × " if comm.get_world_size() > 1 else ""
    precision = str(choose_precision(cfg, device)).removeprefix("torch.")
    logger.info(f"Training on {processes}{device.type} in {precision}, seed {cfg.SEED}.")
    return stages


def _check_before_training(stages: Sequence[StageRun], first: int) -> None:
    """The checks that only the first process makes."""
    tests, notes = {}, {}
    for stage in stages:
        stage.check_outputs()
        for number, dataset in enumerate(stage.evaluator.datasets):
            tests[dataset.name], notes[dataset.name] = dataset, stage.evaluator.notes(number)
    for name, dataset in tests.items():
        check_test_images(dataset)
        for note in notes[name]:
            logger.warning(f"{name}: {note}")
    for stage in stages[first:]:
        # Pseudo-labelling leaves broken images out, however many there are.
        if uses_object_centric(stage.cfg) and not stage.labelling_method:
            check_object_centric_images(
                stage.data.object_centric_paths(stage.cfg),
                stage.num_images,
                stage.cfg.DATALOADER.MAX_BROKEN_SHARE,
            )


def _run(
    stages: Sequence[StageRun], first: int, weights: Weights | None, resumed: Checkpoint | None
) -> Checkpoint:
    """Returns the last stage's final checkpoint."""
    model = stages[first].model(weights, is_starting=not resumed)
    if comm.is_main_process():
        _describe(stages[first], is_resumed=bool(resumed))
    if resumed:
        for stage in stages[: first + 1]:
            stage.best.refresh(stage.model)
        for stage in stages[:first]:
            stage.test_again_if_outdated()

    for number, stage in enumerate(stages[first:], first):
        if number > first:
            model = stage.model(weights, is_starting=True)
        taken = resumed["step"] if resumed else 0
        if taken < stage.length:
            steps = f"{stage.length:,} steps" + (f", resuming after {taken:,}" if taken else "")
            logger.info(f"Stage {number + 1} of {len(stages)}, {stage.name}: {steps}.")
            if not resumed:
                stage.make_pseudo_labels(weights, stages[max(number - 1, 0)].cfg)
            stage.train(model, resumed, sum(later.length for later in stages[number + 1 :]))
        elif weights and stage.length < weights.cfg.SOLVER.MAX_ITER:  # it was cut down to here
            Fitting(stage.cfg, stage.data, model).fit()
        final = stage.checkpoint(model, stage.length)
        weights, resumed = stage.weights(final), None
        if not stage.evaluator.is_saved(weights, stage.folder):
            if stage is stages[-1] and comm.is_main_process():  # in case the evaluation fails
                save_checkpoint(final, stage.outputs, stage.outputs.folder / FINAL)
            stage.test(model)
    return final


def _describe(stage: StageRun, is_resumed: bool) -> None:
    """Writes run.json and config.yaml. A new run first clears what earlier commands left."""
    outputs, folder = stage.outputs, stage.outputs.folder
    if not is_resumed:
        if Evaluation.read(folder):
            logger.info(f"The earlier results are now in {run_folder.set_aside(outputs)}.")
        outputs.remove_all(keep=[folder / run_folder.LOG, folder / run_folder.SPLIT])
    config = as_dict(stage.run_cfg)
    description = run_folder.Description(config, stage.classes, os.getcwd(), trained=True)
    description.write(outputs)
    path = folder / run_folder.CONFIG
    if outputs.owns(path) or not os.path.lexists(path):
        outputs.write_bytes(path, description.config_yaml())
    else:
        logger.info(f"{path} was edited, so it is left as it is. run.json has the config in use.")


def _conclude(stages: Sequence[StageRun], final: Checkpoint) -> None:
    """Puts the last stage's models and results at the top of the folder, and prints all scores."""
    last, rows = stages[-1], dict[str, Evaluation]()
    outputs, folder = last.outputs, last.outputs.folder
    for stage in stages:
        homes = {stage.name: stage.folder, f"{stage.name} (best)": stage.best.folder}
        rows |= {row: found for row, home in homes.items() if (found := Evaluation.read(home))}
    evaluation = rows[last.name]
    save_checkpoint(final | {"thresholds": evaluation.thresholds}, outputs, folder / FINAL)
    evaluation.write(outputs, folder)
    for dataset in evaluation.provenance:
        logger.info(format_results(dataset, rows, "stage"))
    logger.info(f"The model is {folder / FINAL}.")
    if f"{last.name} (best)" in rows:
        best = read_file(last.best.path)
        save_checkpoint(best, outputs, folder / BEST)
        logger.info(f"The best model, of step {best['step']:,}, is {folder / BEST}.")
    else:
        outputs.remove(folder / BEST)
