# A tenth of best's images: the control of best_short_refine.
_BASE_: ../best.yaml
SOLVER: {IMS_PER_BATCH: 4, MAX_ITER: 800, WARMUP_ITERS: 50}
