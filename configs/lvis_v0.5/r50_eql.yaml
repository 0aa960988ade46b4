_BASE_: [r50_rfs.yaml, ../parts/eql.yaml]
