"""Refusing, by name and before any work, the values that a run cannot honour."""

from detectron2.config import CfgNode

from longtail.config.checks import general_problems
from longtail.config.keys import ADDED_CHECKS
from longtail.config.loading import flatten
from longtail.config.stages import stages_of
from longtail.errors import UserError

# The weights pass from stage to stage, so a stage cannot change what they mean.
ARCHITECTURE = (
    "INPUT.FORMAT",
    "MODEL.ANCHOR_GENERATOR.",
    "MODEL.BACKBONE.NAME",
    "MODEL.FPN.",
    "MODEL.PIXEL_",
    "MODEL.RESNETS.",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS",
    "MODEL.ROI_HEADS.IN_FEATURES",
    "MODEL.ROI_HEADS.NAME",
    "MODEL.RPN.IN_FEATURES",
    "MODEL.RPN.BBOX_REG_WEIGHTS",
    "MODEL.RPN.CONV_DIMS",
    "MODEL.ROI_BOX_CASCADE_HEAD.",
    "MODEL.TIMM.NAME",
    *(
        f"MODEL.{head}.{key}"
        for head in ("ROI_BOX_HEAD", "ROI_MASK_HEAD")
        for key in ("NUM_CONV", "NUM_FC", "CONV_DIM", "FC_DIM", "NORM", "POOLER_RESOLUTION")
    ),
)

_WHOLE_RUN = (
    *ARCHITECTURE,
    "FAST_PATH",
    "MODEL.DEVICE",
    "MODEL.MASK_ON",
    "MODEL.META_ARCHITECTURE",
    "MODEL.WEIGHTS",
    "OUTPUT_DIR",
    "SEED",
    "TEST.FIT_CAPS",
)


def validate(cfg: CfgNode) -> None:
    """Checks every stage, and raises one error that lists all that is wrong."""
    problems = [
        f"STAGES.{name}.{key} cannot differ between stages: set it for the whole run."
        for name, overrides in cfg.STAGES.items()
        for key in flatten(overrides)
        if key.startswith(_WHOLE_RUN)
    ]
    problems += [
        f"STAGES.{name}.{key} must be a number: only the run's own can be auto."
        for name, overrides in cfg.STAGES.items()
        for key, value in flatten(overrides).items()
        if value == "auto" and ("_SIZE" in key or key == "SOLVER.MAX_ITER")
    ]
    found = {stage.name: _problems(stage.cfg) for stage in stages_of(cfg)}
    for name, texts in found.items():
        for text in texts:
            everywhere = all(text in others for others in found.values())
            problems.append(text if everywhere else f"Stage {name}: {text}")
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))


def _problems(cfg: CfgNode) -> list[str]:
    """The components' checks may rely on the general keys, such as the batch size."""
    if problems := list(general_problems(cfg)):
        return problems
    for check in ADDED_CHECKS.values():
        try:
            problems += check(cfg)
        except UserError as error:  # such as a name that is in no registry
            problems.append(str(error))
    return problems
