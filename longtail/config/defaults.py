"""The keys that this project adds to detectron2's. docs/configuration.md describes them."""

from detectron2.config import CfgNode
from detectron2.config import get_cfg as get_stock_cfg

LOSSES = ("rpn_cls", "rpn_loc", "cls", "box_reg", "mask")


def get_cfg() -> CfgNode:
    cfg = get_stock_cfg()
    cfg.STAGES = CfgNode(new_allowed=True)
    cfg.FAST_PATH = True
    cfg.CUDNN_BENCHMARK = True

    cfg.DATASETS.IMAGE_ROOT = ""
    cfg.DATASETS.OBJECT_CENTRIC = ()
    cfg.DATASETS.OBJECT_CENTRIC_EXCLUDE = ()
    cfg.DATALOADER.REPEAT_THRESHOLD = "auto"
    cfg.DATALOADER.MAX_BROKEN_SHARE = 0.01
    cfg.INPUT.MOSAIC = CfgNode(
        {"SHARE": 0.0, "GRID": (2, 2), "SAME_CLASS": False, "BOXES": "fixed", "CROP": 0.8}
    )

    model = cfg.MODEL
    model.META_ARCHITECTURE = "LongTailRCNN"
    model.DEVICE = "auto"
    model.LOSSES = LOSSES
    model.ROI_HEADS.NUM_CLASSES = 0
    for head in (model.ROI_BOX_HEAD, model.ROI_MASK_HEAD):
        head.SHARING = CfgNode({"ALPHA": 0.0, "GROUP_BY": "", "NUM_GROUPS": 0, "MERGE": ()})
    model.ROI_BOX_HEAD.CLS_LOSS = CfgNode({"NAME": "CrossEntropy"})

    cfg.SOLVER.OPTIMIZER = "SGD"
    cfg.SOLVER.ACCUMULATE = 1
    cfg.SOLVER.KEEP_CHECKPOINTS = 2
    cfg.SOLVER.AMP.ENABLED = True
    cfg.TEST.IMS_PER_BATCH = 0

    # Keys that only detectron2's git main has, so that a config means the same on both builds.
    cfg.FLOAT32_PRECISION = ""
    cfg.DATALOADER.REPEAT_SQRT = True
    model.ROI_BOX_HEAD.USE_FED_LOSS = False
    model.ROI_BOX_HEAD.USE_SIGMOID_CE = False
    model.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER = 0.5
    model.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES = 50
    cfg.SOLVER.BASE_LR_END = 0.0
    cfg.SOLVER.NUM_DECAYS = 3
    cfg.SOLVER.RESCALE_INTERVAL = False
    return cfg
