"""The test-time caps on detections and proposals, which TEST.FIT_CAPS lets the data raise."""

import logging
from collections.abc import Collection
from typing import NamedTuple

from detectron2.config import CfgNode

logger = logging.getLogger(__name__)


class _Cap(NamedTuple):
    section: str
    per_object: int
    """Room for each object in the most crowded image. Not every detection finds a new object."""


CAPS = {
    "DETECTIONS_PER_IMAGE": _Cap("TEST", 2),
    "POST_NMS_TOPK_TEST": _Cap("MODEL.RPN", 4),
    "PRE_NMS_TOPK_TEST": _Cap("MODEL.RPN", 8),
}
LVIS_DETECTIONS = 300


def keep_chosen_caps(cfg: CfgNode, keys: Collection[str]) -> None:
    """A cap among the dotted `keys` that a user has set is used as it is."""
    if "TEST.FIT_CAPS" not in keys:
        chosen = {name for name, cap in CAPS.items() if f"{cap.section}.{name}" in keys}
        cfg.TEST.FIT_CAPS = tuple(name for name in cfg.TEST.FIT_CAPS if name not in chosen)


def fit_caps(cfg: CfgNode, max_objects: int, federated: bool) -> None:
    """Raises the caps to fit an image of `max_objects`, or as far as LVIS's protocol allows."""
    needed = {name: cap.per_object * max_objects for name, cap in CAPS.items()}
    if federated:
        needed = {"DETECTIONS_PER_IMAGE": min(needed["DETECTIONS_PER_IMAGE"], LVIS_DETECTIONS)}
    raised = []
    for name in cfg.TEST.FIT_CAPS:
        node = cfg.TEST if CAPS[name].section == "TEST" else cfg.MODEL.RPN
        if node[name] < needed.get(name, 0):
            node[name] = needed[name]
            raised.append(f"{CAPS[name].section}.{name} to {needed[name]:,}")
    if raised:
        logger.info(f"An image has {max_objects:,} objects. Raising {', '.join(raised)}.")
