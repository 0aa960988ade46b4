# CAB and MosaicOS as published, in as many steps as rfs takes.
_BASE_: [rfs.yaml, ../../parts/cab.yaml]
SOLVER.MAX_ITER: 4500
STAGES:
  base: {}
  mosaic:
    INPUT.MOSAIC.SHARE: 1.0
    SOLVER: &fine_tuning {BASE_LR: 0.002, BASE_LR_END: 0.002, MAX_ITER: 750, WARMUP_ITERS: 0}
  scenes:
    SOLVER: *fine_tuning
