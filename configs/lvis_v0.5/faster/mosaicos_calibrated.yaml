_BASE_: mosaicos.yaml
STAGES.mosaic.INPUT.MOSAIC.BOXES: calibrated
