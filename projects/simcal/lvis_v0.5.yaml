# The authors' model: class-agnostic boxes and masks, on uniformly drawn images.
_BASE_: [lvis_v0.5/r50_rfs, parts/uniform, simcal.yaml]
MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG: True
MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK: True
