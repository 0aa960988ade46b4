_BASE_: [r50_rfs_2x.yaml, ../parts/r101.yaml]
