_BASE_: small_tiles.yaml
INPUT: {ZOOM: [0.6, 1.8], STITCH: 0.3}
