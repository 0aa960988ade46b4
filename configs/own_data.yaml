# The default: a localiser, a refiner and a linear classifier on a frozen DINOv2.
# Set DATASETS.TRAIN, DATASETS.TEST and DATASETS.IMAGE_ROOT, and DATASETS.OBJECT_CENTRIC if you have
# object-centric images of the classes.
MODEL:
  META_ARCHITECTURE: DecoupledDetector
  WEIGHTS: timm/vit_small_patch14_dinov2.lvd142m
  TIMM.NAME: vit_small_patch14_dinov2
  MASK_ON: True
  REFINER.ENABLED: True
  RPN: {NMS_THRESH: 0.65, PRE_NMS_TOPK_TRAIN: 400, PRE_NMS_TOPK_TEST: 1000, POST_NMS_TOPK_TEST: 100}
  ROI_HEADS.SCORE_THRESH_TEST: 0.0001
INPUT:
  # The short sides are out of reach, so that the longest side alone sets the size.
  MIN_SIZE_TRAIN: [4096]
  MIN_SIZE_TEST: 4096
  MAX_SIZE_TRAIN: auto
  MAX_SIZE_TEST: auto
  OBJECT_CENTRIC_SIZE: auto
  RANDOM_FLIP: none  # MODEL.TOKEN_AUGMENTATION flips, unseen by the backbone and the classifier
DATALOADER: {SAMPLER_TRAIN: RareObjects, NUM_WORKERS: 4}
SOLVER:
  OPTIMIZER: Muon
  IMS_PER_BATCH: 4
  BASE_LR: 0.004
  WEIGHT_DECAY: 0.1
  WEIGHT_DECAY_BIAS: 0.0
  MAX_ITER: auto
  AUTO_ITER_FACTOR: 0.25
  AUTO_ITER_MIN: 600
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 30
  CHECKPOINT_PERIOD: 200
  CLIP_GRADIENTS: {ENABLED: True, CLIP_TYPE: global_norm, CLIP_VALUE: 10}
TEST:
  DETECTIONS_PER_IMAGE: 300
  FIT_CAPS: [DETECTIONS_PER_IMAGE, POST_NMS_TOPK_TEST, PRE_NMS_TOPK_TEST]
