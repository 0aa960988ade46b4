_BASE_: [r50_eqlv2_2x.yaml, ../parts/r101.yaml]
