# own_data on small images, for a tenth of the steps.
_BASE_: ../../../own_data.yaml
INPUT.MAX_SIZE_TRAIN: 280
SOLVER.MAX_ITER: 600
