_BASE_: [rfs.yaml, ../../parts/bags.yaml]
