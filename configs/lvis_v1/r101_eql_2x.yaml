_BASE_: [r101_rfs_2x.yaml, ../parts/eql.yaml]
