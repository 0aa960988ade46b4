# CAB + MosaicOS on RealTail, for two CPU cores. The data is expected in datasets/realtail.
_BASE_: [../parts/r18_small.yaml, ../parts/cab.yaml]
DATASETS:
  TRAIN: [datasets/realtail/annotations/train.json]
  TEST: [datasets/realtail/annotations/val.json]
  IMAGE_ROOT: datasets/realtail/images
  OBJECT_CENTRIC: datasets/realtail/object_centric
  OBJECT_CENTRIC_EXCLUDE: ["cococrop_*"]
MODEL.BACKBONE.FREEZE_AT: 5
INPUT: {MIN_SIZE_TRAIN: [224, 256, 288], MAX_SIZE_TRAIN: 384, MIN_SIZE_TEST: 288, MAX_SIZE_TEST: 384}
DATALOADER.REPEAT_THRESHOLD: 0.02
SOLVER: {MAX_ITER: 3000, STEPS: [2200, 2750], WARMUP_ITERS: 200, CHECKPOINT_PERIOD: 250}
STAGES:
  base: {}
  mosaic:
    INPUT.MOSAIC.SHARE: 1.0
    SOLVER: &fine_tuning {BASE_LR: 0.002, MAX_ITER: 500, STEPS: [], WARMUP_ITERS: 0}
  scenes:
    SOLVER: *fine_tuning
