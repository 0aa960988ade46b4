# Cascade R-CNN, with class-specific regression in each of its three stages.
MODEL:
  ROI_HEADS.NAME: CascadeROIHeads
  RPN.POST_NMS_TOPK_TRAIN: 2000
  ROI_BOX_HEAD.SMOOTH_L1_BETA: 1.0
