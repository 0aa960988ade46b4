_BASE_: [r50_rfs.yaml, ../parts/bags.yaml]
