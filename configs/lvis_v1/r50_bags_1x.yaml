_BASE_: [r50_rfs_1x.yaml, ../parts/bags.yaml, ../parts/all_metrics.yaml]
