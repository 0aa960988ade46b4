# Add it to a recipe, as in `_BASE_: [own_data_rcnn, my_method.yaml]`.
MODEL.ROI_BOX_HEAD:
  NAME: GatedHead
  CLASSIFIER.NAME: UnitWeights
  COSINE_SCALE: 0
  CLS_LOSS: {NAME: Focal, FOCAL.GAMMA: 1.5}
INPUT.TRANSFORMS: [Noise]
DATALOADER.SAMPLER_TRAIN: CrowdedScenes
