"""Choices that the command line and the config both offer. Importing this costs nothing."""

FIXED_BOXES = ("fixed", "whole")
PSEUDO_LABEL_METHODS = {
    "detector": "D: the detector's boxes and classes",
    "relabelled": "D†: its boxes, with the image's class",
    "calibrated": "its boxes and classes, with lower thresholds for rarer classes",
    "calibrated-relabelled": "D‡: those boxes, with the image's class",
    "lore": "the boxes whose erasure makes an image classifier lose the image's class",
}
BOX_SOURCES = (*FIXED_BOXES, *PSEUDO_LABEL_METHODS)
EXTRA_METRICS = ("fixed", "pool", "boundary")
