_BASE_: [rfs.yaml, ../../parts/single_stage.yaml]
