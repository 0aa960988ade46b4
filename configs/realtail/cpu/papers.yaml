# CAB and MosaicOS as published, in as many steps as rfs takes.
_BASE_: [rfs.yaml, ../../parts/cab.yaml]
SOLVER.MAX_ITER: 3000
STAGES:
  base: {}
  mosaic:
    INPUT.MOSAIC.SHARE: 1.0
    SOLVER: &fine_tuning {BASE_LR: 0.0001, BASE_LR_END: 0.0001, MAX_ITER: 500, WARMUP_ITERS: 0}
  scenes:
    SOLVER: *fine_tuning
