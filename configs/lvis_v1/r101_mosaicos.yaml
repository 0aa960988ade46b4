_BASE_: [r101_rfs.yaml, ../parts/mosaicos.yaml]
