_BASE_: [r50_rfs.yaml, ../parts/eqlv2.yaml]
