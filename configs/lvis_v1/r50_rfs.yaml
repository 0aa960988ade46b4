# Repeat-factor sampling, on detectron2's "1x" schedule for LVIS v1: 180,000 steps.
_BASE_: ../parts/r50_fpn.yaml
DATASETS: {TRAIN: [lvis_v1_train], TEST: [lvis_v1_val]}
DATALOADER.REPEAT_THRESHOLD: 0.001
SOLVER: {MAX_ITER: 180000, STEPS: [120000, 160000]}
