_BASE_: [r50_ecm_2x.yaml, ../parts/cascade.yaml, ../parts/swin_t.yaml]
