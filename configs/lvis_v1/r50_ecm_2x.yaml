_BASE_: [r50_rfs_2x.yaml, ../parts/ecm.yaml]
