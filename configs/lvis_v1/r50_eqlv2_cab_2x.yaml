_BASE_: [r50_eqlv2_2x.yaml, ../parts/cab.yaml]
