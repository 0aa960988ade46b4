_BASE_: [rfs.yaml, ../../parts/longer.yaml]
