# Repeat-factor sampling alone, on a frozen ResNet-18. In so few steps AdamW learns more than SGD.
_BASE_: [../../parts/r18_small.yaml, ../../parts/realtail.yaml]
MODEL.BACKBONE.FREEZE_AT: 5
INPUT: {MIN_SIZE_TRAIN: [224, 256, 288], MAX_SIZE_TRAIN: 384, MIN_SIZE_TEST: 288, MAX_SIZE_TEST: 384}
SOLVER:
  OPTIMIZER: AdamW
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  MAX_ITER: 4000
