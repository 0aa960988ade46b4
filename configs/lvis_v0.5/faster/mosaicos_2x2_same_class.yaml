_BASE_: mosaicos.yaml
STAGES.mosaic.INPUT.MOSAIC: {GRID: [2, 2], SAME_CLASS: True}
