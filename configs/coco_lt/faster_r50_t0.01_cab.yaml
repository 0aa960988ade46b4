_BASE_: [faster_r50_t0.01.yaml, ../parts/cab.yaml]
