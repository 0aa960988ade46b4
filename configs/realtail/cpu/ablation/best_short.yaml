# A short best: the control of best_short_refine.
_BASE_: ../best.yaml
SOLVER: {IMS_PER_BATCH: 4, MAX_ITER: 600, WARMUP_ITERS: 50}
