_BASE_: mosaics.yaml
INPUT.PASTE: 2
