# MosaicOS's control: 90,000 more steps on scenes, with no mosaics, of which the best is kept.
_BASE_: mosaicos.yaml
STAGES.mosaic: False
STAGES.scenes.TEST.EVAL_PERIOD: 10000
