# Every image equally often, in place of repeat-factor sampling.
DATALOADER.SAMPLER_TRAIN: TrainingSampler
