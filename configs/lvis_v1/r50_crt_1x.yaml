_BASE_: [r50_rfs_1x.yaml, ../parts/crt.yaml]
