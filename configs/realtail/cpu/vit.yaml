_BASE_: [best.yaml, ../../parts/dinov2_s.yaml]
MODEL.FPN.OUT_CHANNELS: 128
