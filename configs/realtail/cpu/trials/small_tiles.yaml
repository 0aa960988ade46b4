_BASE_: paste.yaml
INPUT.MOSAIC.GRID: [3, 3]
