_BASE_: [faster_r50.yaml, ../parts/x101_32x4d.yaml]
