# Single-stage training against a classifier that tells mosaics from scenes.
_BASE_: single_stage.yaml
STAGES.mosaic.MODEL.ADVERSARIAL.ENABLED: True
