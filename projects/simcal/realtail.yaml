_BASE_: [realtail/cpu/rfs_short, simcal.yaml]
MODEL.SIMCAL.MAX_TAIL_INSTANCES: 100
STAGES.calibration.SOLVER: {IMS_PER_BATCH: 8, MAX_ITER: 200, STEPS: [135, 185]}
