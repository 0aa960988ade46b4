# Any recipe's training, and then calibration with all else frozen.
MODEL.ROI_HEADS.NAME: SimCalROIHeads
STAGES:
  base: {}
  calibration:
    MODEL:
      SIMCAL.CALIBRATE: True
      TRAINABLE: [calibrated.]
      LOSSES: [cls]
      ROI_HEADS.POSITIVE_FRACTION: 0.5
    DATALOADER.SAMPLER_TRAIN: ClassFirst
    SOLVER:
      OPTIMIZER: SGD
      MOMENTUM: 0
      WEIGHT_DECAY: 0
      IMS_PER_BATCH: 16
      BASE_LR: 0.01
      LR_SCHEDULER_NAME: WarmupMultiStepLR
      WARMUP_ITERS: 0
      MAX_ITER: 12000
      STEPS: [8000, 11000]
