_BASE_: [r50_cab.yaml, ../parts/seesaw.yaml]
