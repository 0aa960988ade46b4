# The same branch for the mask predictor.
MODEL.ROI_MASK_HEAD.SHARING.ALPHA: 0.5
