_BASE_: mosaicos.yaml
STAGES.scenes.MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME: BalancedSoftmax
