"""Detectors for mostly rare classes: shared box regressors and MosaicOS, on detectron2."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longtail.inference.detector import Detector

__all__ = ["Detector"]


def __getattr__(name: str) -> Any:
    if name != "Detector":
        raise AttributeError(name)
    from longtail.inference.detector import (
        Detector,  # imports torch, which most commands never need
    )

    return Detector
