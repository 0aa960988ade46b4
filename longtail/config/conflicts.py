"""Values that are each allowed, and cannot go together."""

from collections.abc import Iterator

from detectron2.config import CfgNode


def conflicts(cfg: CfgNode) -> Iterator[str]:
    model, resnet = cfg.MODEL, cfg.MODEL.RESNETS
    if resnet.DEPTH < 50 and (resnet.RES2_OUT_CHANNELS != 64 or resnet.NUM_GROUPS != 1):
        yield f"A ResNet-{resnet.DEPTH} needs MODEL.RESNETS.RES2_OUT_CHANNELS 64 and NUM_GROUPS 1."
    if not model.ROI_BOX_HEAD.NUM_FC + model.ROI_BOX_HEAD.NUM_CONV:
        yield "MODEL.ROI_BOX_HEAD.NUM_FC and NUM_CONV cannot both be 0."
    if int(model.ROI_HEADS.BATCH_SIZE_PER_IMAGE * model.ROI_HEADS.POSITIVE_FRACTION) < 1:
        yield "MODEL.ROI_HEADS.POSITIVE_FRACTION leaves no room for a foreground RoI."
    if set(model.LOSSES) == {"mask"} and (not model.MASK_ON or cfg.INPUT.MOSAIC.SHARE == 1):
        yield "MODEL.LOSSES has only the mask loss, and there are no masks to train on."
    if cfg.SOLVER.MAX_ITER == "auto" and cfg.SOLVER.LR_SCHEDULER_NAME != "WarmupCosineLR":
        yield "SOLVER.MAX_ITER auto needs WarmupCosineLR, the schedule that fits any length."
    if cfg.SOLVER.NESTEROV and not cfg.SOLVER.MOMENTUM:
        yield "SOLVER.NESTEROV needs a SOLVER.MOMENTUM."
    share, batch = cfg.INPUT.MOSAIC.SHARE, cfg.SOLVER.IMS_PER_BATCH
    if 0 < share < 1 and not 0 < round(share * batch) < batch:
        yield f"INPUT.MOSAIC.SHARE {share} cannot split a SOLVER.IMS_PER_BATCH of {batch}."
    if share == 1 and cfg.INPUT.MOSAIC.TEACH == "classifier" and "cls" not in model.LOSSES:
        yield "INPUT.MOSAIC.TEACH classifier needs cls in MODEL.LOSSES, or nothing would learn."
    if model.ADVERSARIAL.ENABLED and not 0 < share < 1:
        yield "MODEL.ADVERSARIAL needs an INPUT.MOSAIC.SHARE between 0 and 1."
    if model.SELF_TRAINING.ENABLED and share != 0.5:
        yield "MODEL.SELF_TRAINING needs an INPUT.MOSAIC.SHARE of 0.5; its WEIGHT sets the balance."
    if set(cfg.DATASETS.TRAIN_GROUPS) != set("rcf") and model.ROI_BOX_HEAD.CLS_LOSS.NAME == "BAGS":
        yield "DATASETS.TRAIN_GROUPS cannot be used with BAGS, which has groups of its own."
    ious, weights = model.ROI_BOX_CASCADE_HEAD.IOUS, model.ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS
    if model.ROI_HEADS.NAME == "CascadeROIHeads" and (
        len(ious) != len(weights) or list(ious[:1]) != model.ROI_HEADS.IOU_THRESHOLDS
    ):
        yield (
            "MODEL.ROI_BOX_CASCADE_HEAD.IOUS must start at MODEL.ROI_HEADS.IOU_THRESHOLDS, "
            "and be as many as its BBOX_REG_WEIGHTS."
        )
    yield from _level_conflicts(model)
    yield from _sharing_conflicts(model, "ROI_BOX_HEAD", "CLS_AGNOSTIC_BBOX_REG")
    yield from _sharing_conflicts(model, "ROI_MASK_HEAD", "CLS_AGNOSTIC_MASK")


def _level_conflicts(model: CfgNode) -> Iterator[str]:
    """Each consumer of feature maps must take an unbroken run of what it is offered."""
    stages = ["res2", "res3", "res4", "res5"]
    levels = [name.replace("res", "p") for name in model.FPN.IN_FEATURES] + ["p6"]
    chain = {
        "RESNETS.OUT_FEATURES": (model.RESNETS.OUT_FEATURES, stages),
        "FPN.IN_FEATURES": (model.FPN.IN_FEATURES, model.RESNETS.OUT_FEATURES),
        "RPN.IN_FEATURES": (model.RPN.IN_FEATURES, levels),
        "ROI_HEADS.IN_FEATURES": (model.ROI_HEADS.IN_FEATURES, model.RPN.IN_FEATURES),
    }
    for key, (taken, offered) in chain.items():
        if not taken or f" {' '.join(taken)} " not in f" {' '.join(offered)} ":
            yield f"MODEL.{key} must be consecutive ones of {offered}, not {taken}."
            return
    if model.FPN.IN_FEATURES[-1] != "res5":
        yield "MODEL.FPN.IN_FEATURES must end with res5."
    if model.RPN.IN_FEATURES not in (levels, levels[:-1]):
        yield f"MODEL.RPN.IN_FEATURES must have all of {levels[:-1]}, or some would never learn."
    for key in ("SIZES", "ASPECT_RATIOS"):
        lists = model.ANCHOR_GENERATOR[key]
        if len(lists) not in (1, len(model.RPN.IN_FEATURES)) or len(set(map(len, lists))) != 1:
            yield f"MODEL.ANCHOR_GENERATOR.{key} needs one list, or an equally long one a level."


def _sharing_conflicts(model: CfgNode, head: str, agnostic_key: str) -> Iterator[str]:
    sharing, key = model[head].SHARING, f"MODEL.{head}.SHARING"
    groups = "".join(sharing.MERGE)
    if not set(groups) <= set("rcf") or len(set(groups)) < len(groups):
        yield f'{key}.MERGE must be sets of r, c and f that do not overlap, such as ["rc", "f"].'
    if bool(sharing.GROUP_BY) != (sharing.NUM_GROUPS > 0):
        yield f"{key}.GROUP_BY and NUM_GROUPS must be set together."
    if sharing.GROUP_BY and sharing.MERGE:
        yield f"{key}.GROUP_BY and MERGE cannot both be set."
    if model[head][agnostic_key] and (sharing.ALPHA or sharing.GROUP_BY or sharing.MERGE):
        yield f"MODEL.{head}.{agnostic_key} leaves nothing for {key} to share."
