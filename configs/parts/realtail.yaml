# RealTail, expected in datasets/realtail. Its COCO crops are left out, as they flatter mosaics.
DATASETS:
  TRAIN: [datasets/realtail/annotations/train.json]
  TEST: [datasets/realtail/annotations/val.json]
  IMAGE_ROOT: datasets/realtail/images
  OBJECT_CENTRIC: datasets/realtail/object_centric
  OBJECT_CENTRIC_EXCLUDE: ["cococrop_*"]
DATALOADER.REPEAT_THRESHOLD: 0.02
SOLVER: {WARMUP_ITERS: 200, CHECKPOINT_PERIOD: 250}
TEST: {DETECTIONS_PER_IMAGE: 300, FIT_CAPS: []}
