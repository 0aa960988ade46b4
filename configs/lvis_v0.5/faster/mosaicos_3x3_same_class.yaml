_BASE_: mosaicos.yaml
STAGES.mosaic.INPUT.MOSAIC: {GRID: [3, 3], SAME_CLASS: True}
