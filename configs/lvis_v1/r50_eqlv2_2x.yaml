_BASE_: [r50_rfs_2x.yaml, ../parts/eqlv2.yaml]
