_BASE_: [rfs.yaml, ../../parts/best.yaml]
