"""Sentences on what makes a test set's scores mean less than they seem to."""

from collections.abc import Iterator, Sequence

import numpy as np
from detectron2.config import CfgNode

from longtail.config.caps import LVIS_DETECTIONS
from longtail.data.store import Store
from longtail.errors import some


def caveats(
    store: Store, cfg: CfgNode, overlap: Sequence[str], untrained: Sequence[str]
) -> Iterator[str]:
    """`overlap` names the test images that were trained on, and `untrained` tested classes."""
    if overlap:
        yield (
            f"{len(overlap):,} of the {len(store):,} test images are training images or copies of "
            f"them, so this overlap inflates the scores: {some(overlap, 3)}."
        )
    if untrained:
        yield (
            f"These tested classes have no training object: {some(untrained)}. They count in AP, "
            "and in none of APr, APc and APf."
        )
    if store.is_federated and cfg.TEST.DETECTIONS_PER_IMAGE >= LVIS_DETECTIONS:
        return  # the benchmark's own limit
    counts = np.diff(store.object_starts)
    caps = {
        "TEST.DETECTIONS_PER_IMAGE": cfg.TEST.DETECTIONS_PER_IMAGE,
        "MODEL.RPN.POST_NMS_TOPK_TEST": cfg.MODEL.RPN.POST_NMS_TOPK_TEST,
    }
    for key, cap in caps.items():
        if crowded := np.count_nonzero(counts > cap):
            yield (
                f"{key} is {cap:,}, which lowers the scores: {crowded:,} of the test images have "
                f"more objects than that, and one has {counts.max():,}."
            )
