# What gained on RealTail: shared predictors, Seesaw, copy-paste, and small mosaics in every batch.
_BASE_: [cab.yaml, mask_cab.yaml, seesaw.yaml]
INPUT:
  PASTE: 2
  MOSAIC: {SHARE: auto, GRID: [3, 3], TEACH: classifier}
