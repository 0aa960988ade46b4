_BASE_: [r50_seesaw_2x.yaml, ../parts/cab.yaml]
