# own_data_448 for a third of the steps.
_BASE_: own_data_448.yaml
SOLVER.AUTO_ITER_FACTOR: 0.085
