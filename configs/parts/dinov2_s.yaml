# A frozen ViT-S that DINOv2 trained without labels, under a simple feature pyramid.
MODEL:
  WEIGHTS: timm/vit_small_patch14_dinov2.lvd142m
  BACKBONE: {NAME: build_vit_pyramid_backbone, FREEZE_AT: 5}
  TIMM.NAME: vit_small_patch14_dinov2
SOLVER: {OPTIMIZER: AdamW, BASE_LR: 0.001, WEIGHT_DECAY: 0.05}
