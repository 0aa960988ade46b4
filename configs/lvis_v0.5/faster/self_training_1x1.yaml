_BASE_: self_training.yaml
STAGES.mosaic.INPUT.MOSAIC.GRID: [1, 1]
