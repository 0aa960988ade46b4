# The classifier and the mask predictor compare directions only.
MODEL: {ROI_BOX_HEAD.COSINE_SCALE: 20, ROI_MASK_HEAD.COSINE_SCALE: 20}
