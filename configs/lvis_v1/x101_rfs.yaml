_BASE_: [r50_rfs.yaml, ../parts/x101_32x8d.yaml]
