_BASE_: [r50_rfs.yaml, ../parts/2x.yaml]
