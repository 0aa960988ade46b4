_BASE_: [r50_ecm_2x.yaml, ../parts/cab.yaml]
