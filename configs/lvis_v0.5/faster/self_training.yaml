_BASE_: [rfs.yaml, ../../parts/self_training.yaml]
