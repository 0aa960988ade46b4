_BASE_: [r50_rfs_2x.yaml, ../parts/seesaw.yaml]
