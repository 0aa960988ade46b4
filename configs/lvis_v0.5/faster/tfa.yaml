_BASE_: [rfs.yaml, ../../parts/tfa.yaml]
