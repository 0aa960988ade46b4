"""Detectors for mostly rare classes: shared box regressors and MosaicOS, on detectron2."""
