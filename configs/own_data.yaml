# A start for your own data. Set DATASETS.TRAIN, DATASETS.TEST and DATASETS.IMAGE_ROOT.
# 12,000 steps suit a few thousand images; docs/own-data.md says how to scale them.
_BASE_: [parts/r50_fpn.yaml, parts/cab.yaml]
SOLVER:
  MAX_ITER: 12000
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 500
  CHECKPOINT_PERIOD: 1000
  CLIP_GRADIENTS: {ENABLED: True, CLIP_TYPE: global_norm, CLIP_VALUE: 10}
TEST.DETECTIONS_PER_IMAGE: 100
