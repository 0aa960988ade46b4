"""The methods whose classes compete in a softmax."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from longtail.config import add_check, add_keys
from longtail.config.limits import POSITIVE, RISING, violations
from longtail.modeling.losses.classification import (
    CLASSIFICATION_LOSS_REGISTRY,
    LOSS_KEYS,
    ClassificationLoss,
    Labels,
    counts,
)
from longtail.ops import masked_mean
from longtail.structures.classes import Classes

add_keys(
    {
        f"{LOSS_KEYS}.BALANCEDSOFTMAX.BACKGROUND_OFFSET": 0.0,
        f"{LOSS_KEYS}.SEESAW": {"P": 0.8, "Q": 2.0, "EPS": 0.01},
        f"{LOSS_KEYS}.BAGS": {"BIN_EDGES": (10, 100, 1000), "OTHERS_RATIO": 8.0},
    }
)


@add_check
def _check(cfg: CfgNode) -> Iterator[str]:
    yield from violations(cfg, {"SEESAW.EPS": POSITIVE, "BAGS.BIN_EDGES": RISING}, LOSS_KEYS)
    is_bags = cfg.MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME == "BAGS"
    if is_bags and set(cfg.DATASETS.TRAIN_GROUPS) != set("rcf"):
        yield "DATASETS.TRAIN_GROUPS cannot be used with BAGS, which has groups of its own."


@CLASSIFICATION_LOSS_REGISTRY.register()
class CrossEntropy(ClassificationLoss):
    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        return labels.mean(F.cross_entropy(logits, labels.classes, reduction="none"))

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)[..., :-1]


@CLASSIFICATION_LOSS_REGISTRY.register()
class BalancedSoftmax(CrossEntropy):
    """BSCE (Ren et al., 2020): training adds each class's log prior, so the logits need not."""

    offsets: Tensor

    def __init__(self, classes: Classes, *, background_offset: float) -> None:
        super().__init__(classes)
        instances = counts(classes.instance_counts)
        offsets = (instances / instances.mean()).log()
        self.constant("offsets", F.pad(offsets, (0, 1), value=background_offset))

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        return super().forward(logits + self.offsets, labels)


@CLASSIFICATION_LOSS_REGISTRY.register()
class Seesaw(ClassificationLoss):
    """Wang et al., 2021: a class pushes rarer ones down less, unless they are mistaken for it.

    The last two logits are the foreground's and the background's.
    """

    extra_logits = 2
    summed_buffers = ("seen",)
    seen: Tensor

    def __init__(self, classes: Classes, *, p: float, q: float, eps: float) -> None:
        super().__init__(classes)
        self.p, self.q, self.eps = p, q, eps
        self.register_buffer("seen", torch.zeros(len(classes) + 1, dtype=torch.long))

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        self.seen.index_add_(0, labels.classes, labels.counted.long())

        logits, objectness = logits.split([self.num_classes, 2], 1)
        background = labels.classes == self.num_classes
        true = labels.classes * ~background
        seen = self.seen[:-1].clamp(min=1).to(logits.dtype).log()
        mitigation = (seen - seen[true, None]).clamp(max=0)
        belief = logits.detach().log_softmax(1)
        compensation = (belief - belief.gather(1, true[:, None]).clamp(min=np.log(self.eps))).relu()
        adjusted = logits + self.p * mitigation + self.q * compensation
        classes = F.cross_entropy(adjusted, true, reduction="none") * ~background
        return labels.mean(
            classes + F.cross_entropy(objectness, background.long(), reduction="none")
        )

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., :-2].softmax(-1) * logits[..., -2:].softmax(-1)[..., :1]


@CLASSIFICATION_LOSS_REGISTRY.register()
class BAGS(ClassificationLoss):
    """Li et al., 2020: classes compete only with those of about their own size.

    The logits are the background's and the foreground's, and then for each group, rarest first,
    one for all "others" and one for each of its classes.
    """

    is_distribution = False
    group: Tensor  # [C + 1]; the background is in none
    place: Tensor  # [C + 1], in the group's softmax
    column: Tensor  # [C], among the logits of all groups

    def __init__(self, classes: Classes, *, bin_edges: Sequence[int], others_ratio: float) -> None:
        super().__init__(classes)
        group = np.digitize(classes.instance_counts, bin_edges)
        self.widths = (np.bincount(group, minlength=len(bin_edges) + 1) + 1).tolist()
        self.extra_logits, self.others_ratio = 2 + len(self.widths), others_ratio
        column = np.argsort(np.argsort(group, kind="stable")) + group + 1
        place = column - (np.cumsum(self.widths) - self.widths)[group]
        self.constant("group", torch.tensor([*group, -1]))
        self.constant("place", torch.tensor([*place, 0]))
        self.constant("column", torch.tensor(column.tolist()))

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        objectness, *groups = logits.split([2, *self.widths], 1)
        foreground = (labels.classes < self.num_classes).long()
        loss = labels.mean(F.cross_entropy(objectness, foreground, reduction="none"))
        numbers = torch.arange(len(groups), device=logits.device)
        members = (self.group[labels.classes] == numbers[:, None]) & labels.valid
        kept = self.draw(members, labels.valid)
        for own, member, keep in zip(groups, members, kept, strict=True):
            errors = F.cross_entropy(own, self.place[labels.classes] * member, reduction="none")
            loss = loss + masked_mean(errors, keep)
        return loss

    def draw(self, members: Tensor, valid: Tensor) -> Tensor:
        """[groups, R]: each group's members, and a few times as many other RoIs."""
        others = valid & ~members
        rank = (
            (torch.rand(others.shape, device=others.device) - others.float()).argsort(1).argsort(1)
        )
        return members | (others & (rank < self.others_ratio * members.sum(1, keepdim=True)))

    def scores(self, logits: Tensor) -> Tensor:
        objectness, *groups = logits.split([2, *self.widths], -1)
        within = torch.cat([own.softmax(-1) for own in groups], -1)
        return within[..., self.column] * objectness.softmax(-1)[..., 1:]
