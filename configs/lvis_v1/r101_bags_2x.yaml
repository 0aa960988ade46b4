_BASE_: [r101_rfs_2x.yaml, ../parts/bags.yaml]
