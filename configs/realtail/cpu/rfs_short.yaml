# A fifth of rfs's images: the baseline of the methods in projects/.
_BASE_: rfs.yaml
SOLVER: {IMS_PER_BATCH: 4, MAX_ITER: 1500}
