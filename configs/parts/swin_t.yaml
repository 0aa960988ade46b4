MODEL:
  WEIGHTS: timm/swin_tiny_patch4_window7_224.ms_in1k
  BACKBONE: {NAME: build_timm_fpn_backbone, FREEZE_AT: 0}
  TIMM: {NAME: swin_tiny_patch4_window7_224, DROP_PATH: 0.2}
SOLVER: {OPTIMIZER: AdamW, BASE_LR: 0.0001, WEIGHT_DECAY: 0.05}
