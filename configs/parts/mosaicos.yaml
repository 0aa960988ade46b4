# MosaicOS: after the base schedule, 90,000 steps on mosaics and 90,000 on scenes, at its last rate.
DATASETS.OBJECT_CENTRIC: datasets/object_centric
STAGES:
  base: {}
  mosaic:
    INPUT.MOSAIC.SHARE: 1.0
    SOLVER: &fine_tuning {BASE_LR: 0.0002, MAX_ITER: 90000, STEPS: [], WARMUP_ITERS: 0}
  scenes:
    SOLVER: *fine_tuning
