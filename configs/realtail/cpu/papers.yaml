# CAB and MosaicOS as published, in as many steps as rfs takes.
_BASE_: [rfs.yaml, ../../parts/cab.yaml]
SOLVER: {MAX_ITER: 3000, STEPS: [2200, 2750]}
STAGES:
  base: {}
  mosaic:
    INPUT.MOSAIC.SHARE: 1.0
    SOLVER: &fine_tuning {BASE_LR: 0.002, MAX_ITER: 500, STEPS: [], WARMUP_ITERS: 0}
  scenes:
    SOLVER: *fine_tuning
