# BAGS: a new, grouped classifier on a frozen cross-entropy model.
_BASE_: uniform.yaml
STAGES:
  base: {}
  groups:
    MODEL: {ROI_BOX_HEAD.CLS_LOSS.NAME: BAGS, RESET: [cls_score], TRAINABLE: [cls_score], LOSSES: [cls]}
    SOLVER: {BASE_LR: 0.01, MAX_ITER: 75000, STEPS: [50000, 68750]}
