_BASE_: [best.yaml, ../../parts/refine.yaml]
