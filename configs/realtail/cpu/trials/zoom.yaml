_BASE_: mosaics.yaml
INPUT.ZOOM: [0.6, 1.8]
