# cRT: a new classifier on a frozen model, from a class drawn first and then one of its images.
_BASE_: uniform.yaml
STAGES:
  base: {}
  classifier:
    DATALOADER.SAMPLER_TRAIN: ClassFirst
    MODEL: {RESET: [cls_score], TRAINABLE: [cls_score], LOSSES: [cls]}
    SOLVER: {MAX_ITER: 75000, STEPS: [50000, 70000]}
