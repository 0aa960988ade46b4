"""The keys of object-centric images, their mosaics and their pseudo-labels, and their checks."""

from collections.abc import Iterator

from detectron2.config import CfgNode

from longtail.config import add_check, add_keys
from longtail.config.limits import FRACTION, NOT_NEGATIVE, POSITIVE, Limit, one_of, violations
from longtail.names import BOX_SOURCES

add_keys(
    {
        "DATASETS": {"OBJECT_CENTRIC": (), "OBJECT_CENTRIC_EXCLUDE": (), "ADD_CLASSES": False},
        "INPUT.OBJECT_CENTRIC_SIZE": 0,
        "INPUT.MOSAIC": {
            "SHARE": 0.0,
            "GRID": (2, 2),
            "SAME_CLASS": False,
            "BOXES": "fixed",
            "CROP": 0.8,
            "TEACH": "all",
            "OPTIONAL": False,
        },
        "PSEUDO_LABELS": {"THRESHOLD": 0.5, "GAMMA": 0.5, "NMS_THRESH": 0.5},
        "PSEUDO_LABELS.LORE": {
            "MOST_BOXES": 20,
            "STOP_PROBABILITY": 0.1,
            "STOP_RATIO": 0.9,
            "FILL": 128,
        },
        "PSEUDO_LABELS.LORE.CLASSIFIER": {
            "NAME": "resnet50",
            "WEIGHTS": "",
            "SIZE": 224,
            "EPOCHS": 90,
            "IMS_PER_BATCH": 256,
            "BASE_LR": 0.1,
        },
    }
)

_LIMITS = {
    "INPUT.MOSAIC.BOXES": Limit(
        f"a .json file or one of {', '.join(BOX_SOURCES)}",
        lambda value: value in BOX_SOURCES or value.endswith(".json"),
    ),
    "INPUT.MOSAIC.CROP": FRACTION,
    "INPUT.MOSAIC.GRID": Limit("rows and columns", lambda grid: len(grid) == 2 and min(grid) > 0),
    "INPUT.MOSAIC.SHARE": FRACTION,
    "INPUT.MOSAIC.TEACH": one_of("all", "classifier"),
    "INPUT.OBJECT_CENTRIC_SIZE": NOT_NEGATIVE,
    "PSEUDO_LABELS.LORE.CLASSIFIER.BASE_LR": NOT_NEGATIVE,
    "PSEUDO_LABELS.LORE.CLASSIFIER.EPOCHS": POSITIVE,
    "PSEUDO_LABELS.LORE.CLASSIFIER.IMS_PER_BATCH": POSITIVE,
    "PSEUDO_LABELS.LORE.CLASSIFIER.SIZE": POSITIVE,
    "PSEUDO_LABELS.LORE.MOST_BOXES": POSITIVE,
    "PSEUDO_LABELS.NMS_THRESH": FRACTION,
}


@add_check
def _check(cfg: CfgNode) -> Iterator[str]:
    yield from violations(cfg, _LIMITS)
    if cfg.DATASETS.ADD_CLASSES and not cfg.DATASETS.OBJECT_CENTRIC:
        yield "DATASETS.ADD_CLASSES needs DATASETS.OBJECT_CENTRIC, whose folders name the classes."
    share, batch, losses = cfg.INPUT.MOSAIC.SHARE, cfg.SOLVER.IMS_PER_BATCH, cfg.MODEL.LOSSES
    if 0 < share < 1 and not 0 < round(share * batch) < batch:
        yield f"INPUT.MOSAIC.SHARE {share} cannot split a SOLVER.IMS_PER_BATCH of {batch}."
    if share == 1 and cfg.INPUT.MOSAIC.TEACH == "classifier" and "cls" not in losses:
        yield "INPUT.MOSAIC.TEACH classifier needs cls in MODEL.LOSSES, or nothing would learn."
    if share == 1 and set(losses) == {"mask"}:
        yield "MODEL.LOSSES has only the mask loss, and mosaics have no masks to train on."
