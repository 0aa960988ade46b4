_BASE_: adversarial.yaml
STAGES.mosaic.INPUT.MOSAIC.GRID: [1, 1]
