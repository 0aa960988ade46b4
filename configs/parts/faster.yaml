# Faster R-CNN: boxes only.
MODEL.MASK_ON: False
