# Self-training: the detector's own labels, with the two halves' losses normalised.
_BASE_: single_stage.yaml
STAGES.mosaic: {INPUT.MOSAIC.BOXES: detector, MODEL.SELF_TRAINING.ENABLED: True}
