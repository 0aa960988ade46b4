_BASE_: [r50_rfs_1x.yaml, ../parts/eqlv2.yaml, ../parts/all_metrics.yaml]
