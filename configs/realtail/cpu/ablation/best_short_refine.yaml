_BASE_: [best_short.yaml, ../../../parts/refine.yaml]
