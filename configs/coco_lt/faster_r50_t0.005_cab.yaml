_BASE_: [faster_r50_t0.005.yaml, ../parts/cab.yaml]
