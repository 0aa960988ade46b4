# own_data on images of 448 pixels.
_BASE_: ../../../own_data.yaml
INPUT.MAX_SIZE_TRAIN: 448
