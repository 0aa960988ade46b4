_BASE_: [../r50_rfs_2x.yaml, ../../parts/mask_cab.yaml]
