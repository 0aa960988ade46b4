# MMDetection's "1x" on LVIS v1, as the regression-bias paper trains: 12 epochs of 6,250 steps.
MODEL.RESNETS.TRAIN_AFFINE: True
SOLVER: {MAX_ITER: 75000, STEPS: [50000, 68750], WARMUP_ITERS: 500, WEIGHT_DECAY_NORM: 0.0001}
