_BASE_: [r50_seesaw_cab_2x.yaml, ../parts/cascade.yaml, ../parts/swin_t.yaml]
