_BASE_: [best.yaml, ../../parts/dinov2_s.yaml]
