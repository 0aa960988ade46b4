_BASE_: [r50_rfs_2x.yaml, ../parts/norcal.yaml]
