# A Mask R-CNN for your own data. Set DATASETS.TRAIN, DATASETS.TEST and DATASETS.IMAGE_ROOT,
# and DATASETS.OBJECT_CENTRIC if you have object-centric images of the classes.
_BASE_: [parts/r50_fpn.yaml, parts/best.yaml]
SOLVER:
  MAX_ITER: auto
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 500
  CHECKPOINT_PERIOD: 1000
  CLIP_GRADIENTS: {ENABLED: True, CLIP_TYPE: global_norm, CLIP_VALUE: 10}
TEST.DETECTIONS_PER_IMAGE: 100
