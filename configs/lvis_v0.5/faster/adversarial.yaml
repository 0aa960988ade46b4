_BASE_: [rfs.yaml, ../../parts/adversarial.yaml]
