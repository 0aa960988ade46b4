_BASE_: [r50_rfs_1x.yaml, ../parts/seesaw.yaml, ../parts/all_metrics.yaml]
