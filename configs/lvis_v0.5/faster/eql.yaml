_BASE_: [rfs.yaml, ../../parts/eql.yaml]
