_BASE_: [r50_seesaw_2x.yaml, ../parts/cascade.yaml, ../parts/swin_t.yaml]
