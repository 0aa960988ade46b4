"""Labelling object-centric pictures with a trained detector."""

from longtail.mosaicos.pseudo_labels.job import LABELLING_OVERRIDES, label_images

__all__ = ["LABELLING_OVERRIDES", "label_images"]
