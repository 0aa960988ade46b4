"""Detectors for mostly rare classes: shared box regressors and MosaicOS, on detectron2."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longtail import config
    from longtail.inference.detector import Detector
    from longtail.training import Run, train

__all__ = ["Detector", "Run", "config", "train"]

_HOMES = {"Detector": "inference.detector", "Run": "training", "train": "training"}


def __getattr__(name: str) -> Any:
    """These import torch, which most commands never need, so they are loaded on first use."""
    if name == "config":
        return import_module("longtail.config")
    if name not in _HOMES:
        raise AttributeError(f"module 'longtail' has no attribute {name!r}")
    return getattr(import_module(f"longtail.{_HOMES[name]}"), name)
