"""The keys that this project adds to detectron2's. docs/configuration.md describes them."""

from detectron2.config import CfgNode
from detectron2.config import get_cfg as get_stock_cfg

from longtail.config.keys import with_added_keys

LOSSES = ("rpn_cls", "rpn_loc", "cls", "box_reg", "mask")


def get_cfg() -> CfgNode:
    cfg = get_stock_cfg()
    cfg.STAGES = CfgNode(new_allowed=True)
    cfg.FAST_PATH = True

    cfg.DATASETS.IMAGE_ROOT = ""
    cfg.DATASETS.OBJECT_CENTRIC = ()
    cfg.DATASETS.OBJECT_CENTRIC_EXCLUDE = ()
    cfg.DATASETS.TRAIN_GROUPS = "rcf"
    cfg.DATASETS.TRAIN_SHOTS = 0
    cfg.DATALOADER.REPEAT_THRESHOLD = "auto"
    cfg.DATALOADER.MAX_BROKEN_SHARE = 0.01
    cfg.INPUT.MOSAIC = CfgNode(
        {
            "SHARE": 0.0,
            "GRID": (2, 2),
            "SAME_CLASS": False,
            "BOXES": "fixed",
            "CROP": 0.8,
            "TEACH": "all",
            "OPTIONAL": False,
        }
    )

    cfg.PSEUDO_LABELS = CfgNode({"THRESHOLD": 0.5, "GAMMA": 0.5, "NMS_THRESH": 0.5})
    cfg.PSEUDO_LABELS.LORE = CfgNode(
        {"MOST_BOXES": 20, "STOP_PROBABILITY": 0.1, "STOP_RATIO": 0.9, "FILL": 128}
    )
    cfg.PSEUDO_LABELS.LORE.CLASSIFIER = CfgNode(
        {
            "NAME": "resnet50",
            "WEIGHTS": "",
            "SIZE": 224,
            "EPOCHS": 90,
            "IMS_PER_BATCH": 256,
            "BASE_LR": 0.1,
        }
    )

    model = cfg.MODEL
    model.META_ARCHITECTURE = "LongTailRCNN"
    model.DEVICE = "auto"
    model.LOSSES = LOSSES
    model.TRAINABLE = ()
    model.RESET = ()
    model.RESNETS.TRAIN_AFFINE = False
    model.TIMM = CfgNode({"NAME": "", "DROP_PATH": 0.0})
    model.SELF_TRAINING = CfgNode({"ENABLED": False, "WEIGHT": 1.0, "DECAY": 0.9997})
    model.ADVERSARIAL = CfgNode({"ENABLED": False, "WEIGHT": 0.1, "RAMP": 10.0, "CONV_DIM": 256})
    model.ROI_HEADS.NUM_CLASSES = 0
    for head in (model.ROI_BOX_HEAD, model.ROI_MASK_HEAD):
        head.SHARING = CfgNode({"ALPHA": 0.0, "GROUP_BY": "", "NUM_GROUPS": 0, "MERGE": ()})
        head.COSINE_SCALE = 0.0
    model.ROI_BOX_HEAD.CLS_LOSS = CfgNode(
        {
            "NAME": "CrossEntropy",
            "BAGS": {"BIN_EDGES": (10, 100, 1000), "OTHERS_RATIO": 8.0},
            "BALANCEDSOFTMAX": {"BACKGROUND_OFFSET": 0.0},
            "ECM": {"BACKGROUND_RATIO": 6.3313},
            "EQL": {"THRESHOLD": 0.0011},
            "EQLV2": {"GAMMA": 12.0, "MU": 0.8, "ALPHA": 4.0},
            "FEDERATED": {"NUM_CLASSES": 50, "POWER": 0.5},
            "SEESAW": {"P": 0.8, "Q": 2.0, "EPS": 0.01},
        }
    )

    cfg.SOLVER.OPTIMIZER = "SGD"
    cfg.SOLVER.AUTO_ITER_FACTOR = 1.0
    cfg.SOLVER.ACCUMULATE = 1
    cfg.SOLVER.KEEP_CHECKPOINTS = 2
    cfg.SOLVER.AMP.ENABLED = True
    cfg.TEST.IMS_PER_BATCH = 0
    cfg.TEST.FIT_CAPS = ()
    cfg.TEST.METRICS = ()
    cfg.TEST.COUNT_BINS = ()
    cfg.TEST.NORCAL_GAMMA = 0.0
    cfg.TEST.ORACLE_CLASSES = False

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
    return with_added_keys(cfg)
