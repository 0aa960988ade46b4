# One fine-tuning, on half scenes and half mosaics.
_BASE_: mosaicos.yaml
STAGES: {mosaic: {INPUT.MOSAIC.SHARE: 0.5}, scenes: False}
