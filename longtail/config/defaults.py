"""The default config: detectron2's keys, those of no one component, and those that are added.

docs/configuration.md describes them all.
"""

from importlib import import_module

from detectron2.config import CfgNode
from detectron2.config import get_cfg as get_stock_cfg

from longtail.config.keys import add_keys, with_added_keys

# Modules whose components add their keys and checks when they are imported, as plug-ins do.
BUILT_IN = (
    "longtail.data.transforms",
    "longtail.data.samplers",
    "longtail.modeling",
    "longtail.mosaicos.config",
    "longtail.mosaicos.joint_training",
)

add_keys(
    {
        "FAST_PATH": True,
        "DATASETS": {"IMAGE_ROOT": "", "TRAIN_GROUPS": "rcf", "TRAIN_SHOTS": 0},
        "DATALOADER.MAX_BROKEN_SHARE": 0.01,
        "SOLVER": {
            "OPTIMIZER": "SGD",
            "ACCUMULATE": 1,
            "AUTO_ITER_FACTOR": 1.0,
            "AUTO_ITER_MIN": 0,
            "KEEP_CHECKPOINTS": 2,
        },
        "TEST": {"IMS_PER_BATCH": 0, "METRICS": (), "COUNT_BINS": (), "FIT_CAPS": ()},
    }
)


def get_cfg() -> CfgNode:
    for module in BUILT_IN:
        import_module(module)
    cfg = get_stock_cfg()
    cfg.STAGES = CfgNode(new_allowed=True)
    cfg.DATALOADER.REPEAT_THRESHOLD = "auto"
    cfg.MODEL.DEVICE = "auto"
    cfg.MODEL.META_ARCHITECTURE = "LongTailRCNN"
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 0
    cfg.SOLVER.AMP.ENABLED = True

    # Keys that only detectron2's git main has, so that a config means the same on both builds.
    cfg.FLOAT32_PRECISION = ""
    cfg.DATALOADER.REPEAT_SQRT = True
    cfg.MODEL.ROI_BOX_HEAD.USE_FED_LOSS = False
    cfg.MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE = False
    cfg.MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER = 0.5
    cfg.MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES = 50
    cfg.SOLVER.BASE_LR_END = 0.0
    cfg.SOLVER.NUM_DECAYS = 3
    cfg.SOLVER.RESCALE_INTERVAL = False
    return with_added_keys(cfg)
