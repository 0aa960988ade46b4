# MosaicOS's control: 90,000 more steps on scenes, with no mosaics.
_BASE_: mosaicos.yaml
STAGES.mosaic: False
