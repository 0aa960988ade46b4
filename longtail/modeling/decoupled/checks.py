"""What the decoupled detector can honour of the config."""

from collections.abc import Iterator

from detectron2.config import CfgNode

from longtail.config import add_keys, flatten, get_cfg
from longtail.config.limits import FRACTION, POSITIVE, Limit, one_of, violations
from longtail.errors import some
from longtail.modeling.backbones.timm import check_timm_name

add_keys({"MODEL.TOKEN_AUGMENTATION": {"FLIP": True, "ZOOM": 1.25}})

_LIMITS = {
    "MODEL.TOKEN_AUGMENTATION.ZOOM": Limit("from 1 to 2", lambda zoom: 1 <= zoom <= 2),
    "MODEL.LOSSES": Limit("all of them, or all but mask", lambda v: len({*v, "mask"}) == 5),
    "MODEL.REFINER.ENABLED": one_of(True),
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": FRACTION,
    "MODEL.RPN.NMS_THRESH": FRACTION,
    "MODEL.RPN.POST_NMS_TOPK_TEST": POSITIVE,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": POSITIVE,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": POSITIVE,
    "INPUT.OBJECT_CENTRIC_SIZE": POSITIVE,
}
_READ = (
    *_LIMITS,
    *(f"MODEL.{key}" for key in ("DEVICE", "MASK_ON", "META_ARCHITECTURE", "PIXEL_", "REFINER.")),
    *(
        f"MODEL.{key}"
        for key in ("RESET", "TIMM.NAME", "TOKEN_AUGMENTATION.", "TRAINABLE", "WEIGHTS")
    ),
    "MODEL.RESNETS.STRIDE_IN_1X1",  # which all weights set
    "MODEL.ROI_HEADS.NUM_CLASSES",
)
_OF_RCNN = ("MODEL.", "INPUT.MOSAIC.SHARE", "TEST.NORCAL_GAMMA", "TEST.ORACLE_CLASSES")


def problems(cfg: CfgNode) -> Iterator[str]:
    check_timm_name("MODEL.TIMM.NAME", cfg.MODEL.TIMM.NAME)
    yield from violations(cfg, _LIMITS)
    defaults = flatten(get_cfg())
    ignored = [
        key
        for key, value in flatten(cfg).items()
        if key.startswith(_OF_RCNN) and not key.startswith(_READ) and value != defaults[key]
    ]
    if ignored:
        yield (
            f"DecoupledDetector, the model of own_data, would ignore {some(ignored, 4)}. For an "
            "R-CNN, start from `_BASE_: own_data_rcnn`."
        )
