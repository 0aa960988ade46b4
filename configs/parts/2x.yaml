# MMDetection's "2x" on LVIS v1: 24 epochs.
_BASE_: 1x.yaml
SOLVER: {MAX_ITER: 150000, STEPS: [100000, 137500]}
