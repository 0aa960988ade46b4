_BASE_: [faster_r50.yaml, ../parts/r101.yaml]
