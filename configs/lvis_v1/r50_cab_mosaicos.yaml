_BASE_: [r50_cab.yaml, ../parts/mosaicos.yaml]
