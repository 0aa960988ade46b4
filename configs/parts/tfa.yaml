# TFA: train without the rare classes, fit their output layers, then tune all on ten shots each.
MODEL.ROI_BOX_HEAD.COSINE_SCALE: 20
STAGES:
  base:
    DATASETS.TRAIN_GROUPS: cf
  rare:
    DATASETS.TRAIN_GROUPS: r
    MODEL: &output_layers {TRAINABLE: [cls_score, bbox_pred], LOSSES: [cls, box_reg]}
    SOLVER: {BASE_LR: 0.005, MAX_ITER: 20000, STEPS: [], WARMUP_ITERS: 0, WEIGHT_DECAY: 0}
  balanced:
    DATASETS.TRAIN_SHOTS: 10
    MODEL: *output_layers
    SOLVER: {BASE_LR: 0.0005, MAX_ITER: 2000, STEPS: [], WARMUP_ITERS: 0}
