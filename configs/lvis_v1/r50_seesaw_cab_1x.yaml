_BASE_: [r50_seesaw_1x.yaml, ../parts/cab.yaml]
