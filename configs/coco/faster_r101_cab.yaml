_BASE_: [faster_r101.yaml, ../parts/cab.yaml]
