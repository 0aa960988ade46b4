_BASE_: [r50_rfs_2x.yaml, ../parts/cab.yaml]
