# BALMS without its meta sampler: the classifier of a sigmoid model, tuned with the class priors.
MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME: Sigmoid
STAGES:
  base: {}
  balanced:
    MODEL: {ROI_BOX_HEAD.CLS_LOSS.NAME: BALMS, TRAINABLE: [cls_score], LOSSES: [cls]}
    SOLVER: {MAX_ITER: 22000, STEPS: [11000, 18000]}
