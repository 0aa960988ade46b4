# Faster R-CNN on COCO's "1x" schedule: 90,000 steps.
_BASE_: [../parts/r50_fpn.yaml, ../parts/faster.yaml, ../parts/uniform.yaml]
DATASETS: {TRAIN: [coco_2017_train], TEST: [coco_2017_val]}
MODEL.ROI_HEADS.SCORE_THRESH_TEST: 0.05
INPUT.MIN_SIZE_TRAIN: [800]
SOLVER: {MAX_ITER: 90000, STEPS: [60000, 80000]}
TEST: {DETECTIONS_PER_IMAGE: 100, FIT_CAPS: []}
