# Repeat-factor sampling alone, on a ResNet-50 at 512 pixels. This tier has not yet been run.
_BASE_: [../../parts/r50_fpn.yaml, ../../parts/realtail.yaml]
MODEL:
  ANCHOR_GENERATOR.SIZES: [[20], [40], [80], [160], [320]]
  ROI_HEADS.BATCH_SIZE_PER_IMAGE: 256
INPUT: {MIN_SIZE_TRAIN: [256, 320, 384, 448], MAX_SIZE_TRAIN: 512, MIN_SIZE_TEST: 448, MAX_SIZE_TEST: 512}
SOLVER:
  MAX_ITER: 6000
  LR_SCHEDULER_NAME: WarmupCosineLR
  CHECKPOINT_PERIOD: 2000
  CLIP_GRADIENTS: {ENABLED: True, CLIP_TYPE: global_norm, CLIP_VALUE: 10}
