_BASE_: mosaicos.yaml
STAGES.mosaic.INPUT.MOSAIC.GRID: [1, 1]
