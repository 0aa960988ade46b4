_BASE_: ../best.yaml
INPUT.MOSAIC.GRID: [2, 2]
