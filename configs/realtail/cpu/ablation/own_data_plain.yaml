# own_data_short with no augmentation, and with repeat factors.
_BASE_: own_data_short.yaml
MODEL.TOKEN_AUGMENTATION: {FLIP: False, ZOOM: 1}
DATALOADER.SAMPLER_TRAIN: RepeatFactorTrainingSampler
