_BASE_: single_stage.yaml
STAGES.mosaic.INPUT.MOSAIC.BOXES: lore
