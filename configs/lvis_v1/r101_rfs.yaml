_BASE_: [r50_rfs.yaml, ../parts/r101.yaml]
