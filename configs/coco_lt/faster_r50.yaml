# `longtail coco-lt` makes the training file. 75,000 steps are 12 epochs of it.
_BASE_: ../coco/faster_r50.yaml
DATASETS: {TRAIN: [datasets/coco/annotations/coco_lt_train.json], IMAGE_ROOT: datasets/coco/train2017}
DATALOADER: {SAMPLER_TRAIN: RepeatFactorTrainingSampler, REPEAT_THRESHOLD: 0.003}
SOLVER: {MAX_ITER: 75000, STEPS: [50000, 68750]}
TEST.COUNT_BINS: [20, 400, 8000]
