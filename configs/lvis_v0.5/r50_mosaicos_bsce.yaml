_BASE_: r50_mosaicos.yaml
STAGES.scenes.MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME: BalancedSoftmax
