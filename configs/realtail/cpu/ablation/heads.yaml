_BASE_: mosaics.yaml
INPUT.MOSAIC.SHARE: 0
