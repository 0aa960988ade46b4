_BASE_: heads.yaml
