"""Labelling object-centric images with a trained detector."""

from longtail.mosaicos.pseudo_labels.job import LABELLING_OVERRIDES, check_output, label_images

__all__ = ["LABELLING_OVERRIDES", "check_output", "label_images"]
