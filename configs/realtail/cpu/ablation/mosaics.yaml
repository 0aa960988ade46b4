_BASE_: paste.yaml
INPUT.PASTE: 0
