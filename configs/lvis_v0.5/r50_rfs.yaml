# Repeat-factor sampling, on detectron2's "1x" schedule for LVIS v0.5: 90,000 steps.
_BASE_: ../lvis_v1/r50_rfs.yaml
DATASETS: {TRAIN: [lvis_v0.5_train], TEST: [lvis_v0.5_val]}
MODEL.ROI_BOX_HEAD.CLS_LOSS.EQL.THRESHOLD: 0.00177
SOLVER: {MAX_ITER: 90000, STEPS: [60000, 80000]}
