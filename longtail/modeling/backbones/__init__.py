"""Backbones, by name from detectron2's registry, to which importing this package adds two."""

from longtail.modeling.backbones.build import build_backbone

__all__ = ["build_backbone"]
