"""The checks of the keys that belong to no one component."""

import re
from collections.abc import Iterator

from detectron2.config import CfgNode

from longtail.config.caps import CAPS
from longtail.config.limits import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    RISING,
    Limit,
    one_of,
    some_of,
    violations,
)
from longtail.names import EXTRA_METRICS

_LIMITS = {
    "DATALOADER.MAX_BROKEN_SHARE": FRACTION,
    "DATALOADER.NUM_WORKERS": NOT_NEGATIVE,
    "DATASETS.PROPOSAL_FILES_TEST": one_of(()),
    "DATASETS.PROPOSAL_FILES_TRAIN": one_of(()),
    "DATASETS.TRAIN_GROUPS": Limit(
        "some of the letters r, c and f", lambda letters: letters and set(letters) <= set("rcf")
    ),
    "FLOAT32_PRECISION": one_of(""),
    "INPUT.FORMAT": one_of("BGR", "RGB"),
    "INPUT.MASK_FORMAT": one_of("polygon", "bitmask"),
    "INPUT.MAX_SIZE_TEST": POSITIVE,
    "INPUT.MAX_SIZE_TRAIN": POSITIVE,
    "INPUT.MIN_SIZE_TEST": NOT_NEGATIVE,
    "MODEL.DEVICE": Limit(
        "auto, cpu, cuda or cuda:N", lambda name: re.fullmatch(r"auto|cpu|cuda(:\d+)?", name)
    ),
    "SOLVER.ACCUMULATE": POSITIVE,
    "SOLVER.AUTO_ITER_FACTOR": POSITIVE,
    "SOLVER.AUTO_ITER_MIN": NOT_NEGATIVE,
    "SOLVER.BASE_LR": NOT_NEGATIVE,
    "SOLVER.CHECKPOINT_PERIOD": POSITIVE,
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": one_of("value", "norm", "global_norm"),
    "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": POSITIVE,
    "SOLVER.IMS_PER_BATCH": POSITIVE,
    "SOLVER.KEEP_CHECKPOINTS": POSITIVE,
    "SOLVER.LR_SCHEDULER_NAME": one_of("WarmupMultiStepLR", "WarmupCosineLR"),
    "SOLVER.MAX_ITER": POSITIVE,
    "SOLVER.MOMENTUM": FRACTION,
    "SOLVER.OPTIMIZER": one_of("SGD", "AdamW", "Muon"),
    "SOLVER.REFERENCE_WORLD_SIZE": one_of(0),
    "SOLVER.RESCALE_INTERVAL": one_of(False),
    "SOLVER.STEPS": RISING,
    "SOLVER.WARMUP_FACTOR": FRACTION,
    "SOLVER.WARMUP_ITERS": NOT_NEGATIVE,
    "SOLVER.WARMUP_METHOD": one_of("linear", "constant"),
    "SOLVER.WEIGHT_DECAY": NOT_NEGATIVE,
    "TEST.AUG.ENABLED": one_of(False),
    "TEST.COUNT_BINS": RISING,
    "TEST.DETECTIONS_PER_IMAGE": POSITIVE,
    "TEST.EVAL_PERIOD": NOT_NEGATIVE,
    "TEST.EXPECTED_RESULTS": one_of([]),
    "TEST.FIT_CAPS": some_of(*CAPS),
    "TEST.IMS_PER_BATCH": NOT_NEGATIVE,
    "TEST.METRICS": some_of(*EXTRA_METRICS),
    "TEST.PRECISE_BN.ENABLED": one_of(False),
    "VERSION": one_of(2),
    "VIS_PERIOD": one_of(0),
}


def general_problems(cfg: CfgNode) -> Iterator[str]:
    yield from violations(cfg, _LIMITS)
    if cfg.SOLVER.MAX_ITER == "auto" and cfg.SOLVER.LR_SCHEDULER_NAME != "WarmupCosineLR":
        yield "SOLVER.MAX_ITER auto needs WarmupCosineLR, the schedule that fits any length."
    if cfg.SOLVER.NESTEROV and not cfg.SOLVER.MOMENTUM:
        yield "SOLVER.NESTEROV needs a SOLVER.MOMENTUM."
