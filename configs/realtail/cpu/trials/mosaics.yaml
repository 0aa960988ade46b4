_BASE_: adamw.yaml
INPUT.MOSAIC: {SHARE: 0.125, TEACH: classifier}
