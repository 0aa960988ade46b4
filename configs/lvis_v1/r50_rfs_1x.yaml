_BASE_: [r50_rfs.yaml, ../parts/1x.yaml]
