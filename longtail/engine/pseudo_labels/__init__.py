"""Labelling object-centric pictures with a trained detector."""

from longtail.engine.pseudo_labels.job import LABELLING_OVERRIDES, label_pictures

__all__ = ["LABELLING_OVERRIDES", "label_pictures"]
