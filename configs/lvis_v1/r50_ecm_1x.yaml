_BASE_: [r50_rfs_1x.yaml, ../parts/ecm.yaml, ../parts/all_metrics.yaml]
