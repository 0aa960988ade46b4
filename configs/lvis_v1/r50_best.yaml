# The recipe that is best on RealTail, in as many steps as r50_rfs. It has not yet been run on LVIS.
_BASE_: [r50_rfs.yaml, ../parts/best.yaml]
DATASETS.OBJECT_CENTRIC: datasets/object_centric
DATALOADER.NUM_WORKERS: 16  # copy-paste and mosaics decode nearly four files for each image
