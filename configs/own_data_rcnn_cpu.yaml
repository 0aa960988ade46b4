# The same for a machine with no GPU: small heads on a frozen DINOv2, at 288 pixels.
_BASE_: [own_data_rcnn.yaml, parts/r18_small.yaml, parts/dinov2_s.yaml]
MODEL.FPN.OUT_CHANNELS: 128
INPUT: {MIN_SIZE_TRAIN: [224, 256, 288], MAX_SIZE_TRAIN: 512, MIN_SIZE_TEST: 288, MAX_SIZE_TEST: 512}
# The factor gives RealTail about the 4,000 steps of realtail/cpu/vit.
SOLVER: {AUTO_ITER_FACTOR: 0.34, WARMUP_ITERS: 200, CHECKPOINT_PERIOD: 100}
