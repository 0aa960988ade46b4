_BASE_: [faster_r50.yaml, ../parts/cab.yaml]
