_BASE_: [../rfs.yaml, ../../../parts/cab.yaml, ../../../parts/mask_cab.yaml, ../../../parts/seesaw.yaml]
