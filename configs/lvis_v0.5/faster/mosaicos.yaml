_BASE_: [rfs.yaml, ../../parts/mosaicos.yaml]
