_BASE_: self_training.yaml
STAGES.mosaic.INPUT.MOSAIC.BOXES: calibrated-relabelled
