_BASE_: [r50_seesaw_2x.yaml, ../parts/r101.yaml]
