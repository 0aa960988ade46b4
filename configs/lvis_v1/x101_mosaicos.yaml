_BASE_: [x101_rfs.yaml, ../parts/mosaicos.yaml]
