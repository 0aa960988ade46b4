"""Sharing per-class output layers between classes.

Zhu et al., "Rectify the Regression Bias in Long-Tailed Object Detection", give three remedies,
and all are one formula. With a map g from classes to heads, class c uses α·W₀ + (1 − α)·W[g(c)].
The class-agnostic branch (CAB) has g(c) = c; clustering and merging have α = 0 and another g.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor, nn

from longtail.config import add_check, add_keys
from longtail.config.limits import FRACTION, one_of, violations
from longtail.errors import UserError
from longtail.structures.classes import Classes

_AGNOSTIC_KEYS = {"ROI_BOX_HEAD": "CLS_AGNOSTIC_BBOX_REG", "ROI_MASK_HEAD": "CLS_AGNOSTIC_MASK"}
_DEFAULTS = {"ALPHA": 0.0, "GROUP_BY": "", "NUM_GROUPS": 0, "MERGE": ()}
_LIMITS = {"ALPHA": FRACTION, "GROUP_BY": one_of("", "count", "scale")}

add_keys({f"MODEL.{head}.SHARING": _DEFAULTS for head in _AGNOSTIC_KEYS})


@add_check
def _check(cfg: CfgNode) -> Iterator[str]:
    for head, agnostic_key in _AGNOSTIC_KEYS.items():
        sharing, key = cfg.MODEL[head].SHARING, f"MODEL.{head}.SHARING"
        yield from violations(cfg, _LIMITS, key)
        groups = "".join(sharing.MERGE)
        if not set(groups) <= set("rcf") or len(set(groups)) < len(groups):
            yield f'{key}.MERGE must be sets of r, c and f that do not overlap, as in ["rc", "f"].'
        if bool(sharing.GROUP_BY) != (sharing.NUM_GROUPS > 0):
            yield f"{key}.GROUP_BY and NUM_GROUPS must be set together."
        if sharing.GROUP_BY and sharing.MERGE:
            yield f"{key}.GROUP_BY and MERGE cannot both be set."
        if cfg.MODEL[head][agnostic_key] and (sharing.ALPHA or sharing.GROUP_BY or sharing.MERGE):
            yield f"MODEL.{head}.{agnostic_key} leaves nothing for {key} to share."


@dataclass(frozen=True)
class Sharing:
    """Which classes share what."""

    alpha: float = 0.0
    group_by: str = ""
    """"count" or "scale" clusters the classes into `num_groups` heads."""
    num_groups: int = 0
    merge: Sequence[str] = ()
    """Each entry, such as "r" or "rc", names frequency groups that get one head together."""

    @classmethod
    def from_config(cls, node: CfgNode, class_agnostic: bool) -> "Sharing":
        if class_agnostic:
            return cls(merge=("rcf",))
        return cls(**{key.lower(): value for key, value in node.items()})

    def heads(self, classes: Classes) -> list[int]:
        """Each class's head, numbered from 0 without gaps."""
        if not classes.num_images and (self.group_by or set(self.merge) - {"rcf"}):
            raise UserError("SHARING.GROUP_BY and SHARING.MERGE need the training data's counts.")
        heads = np.arange(len(classes))
        if self.group_by:
            by = {"count": classes.instance_counts, "scale": classes.mean_scales}[self.group_by]
            rank = np.argsort(np.argsort(-np.array(by), kind="stable"))
            heads = rank * self.num_groups // len(classes)
        for number, groups in enumerate(self.merge, len(classes)):
            heads[np.isin(classes.frequencies, list(groups))] = number
        return np.unique(heads, return_inverse=True)[1].tolist()


def unit(x: Tensor) -> Tensor:
    """Scaled to length 1 along the last dimension."""
    return x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-6)


class SharedLinear(nn.Module):
    """A layer with `outputs` values for each class, shared between classes as `sharing` says.

    `in_shape` is (channels,) to stand for a linear layer, or (channels, 1, 1) for a convolution.
    With no sharing, or one head for all, its state is exactly that of detectron2's layer. With a
    `cosine_scale`, the input and each branch's weights are scaled to length 1 first.
    """

    heads: Tensor
    alpha: Tensor

    def __init__(
        self,
        in_shape: Sequence[int],
        outputs: int,
        classes: Classes,
        sharing: Sharing,
        cosine_scale: float = 0.0,
    ) -> None:
        super().__init__()
        heads = sharing.heads(classes)
        self.outputs, self.instance_counts = outputs, classes.instance_counts
        self.has_branch, self.cosine_scale = sharing.alpha > 0, cosine_scale
        is_stock = max(heads) == 0 or heads == list(range(len(heads)))
        self.register_buffer("heads", torch.tensor(heads), persistent=not is_stock)
        self.register_buffer("alpha", torch.tensor(sharing.alpha), persistent=self.has_branch)
        rows = (max(heads) + 1) * outputs
        self.weight = nn.Parameter(torch.randn(rows, *in_shape) * 0.001)
        self.bias = nn.Parameter(torch.zeros(rows))
        if self.has_branch:
            self.shared_weight = nn.Parameter(torch.randn(outputs, *in_shape) * 0.001)
            self.shared_bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        """[R, N, outputs] from `x` [R, N, channels], each row by its own one of `classes` [R]."""
        weight, bias = self._mixed(self.heads[classes])
        return torch.baddbmm(bias[:, None], self._input(x), weight.transpose(1, 2))

    def for_every_class(self, x: Tensor) -> Tensor:
        """[..., classes × outputs] from `x` [..., channels]."""
        weight, bias = self._mixed(self.heads)
        return F.linear(self._input(x), weight.flatten(0, 1), bias.flatten())

    def _mixed(self, heads: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [R, outputs, channels] and biases [R, outputs]."""
        weight = self._rows(self.weight).unflatten(0, (-1, self.outputs)).index_select(0, heads)
        bias = self.bias.view(-1, self.outputs).index_select(0, heads)
        if self.has_branch:
            weight = weight.lerp(self._rows(self.shared_weight), self.alpha)
            bias = bias.lerp(self.shared_bias, self.alpha)
        return weight * self.cosine_scale if self.cosine_scale else weight, bias

    def _input(self, x: Tensor) -> Tensor:
        return unit(x) if self.cosine_scale else x

    def _rows(self, weight: Tensor) -> Tensor:
        return unit(weight.flatten(1)) if self.cosine_scale else weight.flatten(1)

    def fold(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The class-specific layer with the outputs of `state`, whatever sharing that had."""
        folded = {}
        for name in ("weight", "bias"):
            own = state[name].float().unflatten(0, (-1, self.outputs))
            if "heads" in state:
                own = own[state["heads"]]
            elif len(own) == 1:
                own = own.expand(len(self.heads), *own.shape[1:])
            if "alpha" in state:
                own = own.lerp(state[f"shared_{name}"].float(), float(state["alpha"]))
            folded[name] = own.flatten(0, 1)
        return folded

    def unfold(self, folded: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The state of this layer that is nearest to a class-specific one.

        The branch starts as the mean over classes, and a head as the mean over its members, both
        weighted by instances. With a head a class and α below 1, the outputs are unchanged.
        """
        state = {name: value.cpu() for name, value in self.state_dict().items()}
        counts = torch.tensor(self.instance_counts).clamp(min=1).double()
        members = F.one_hot(self.heads.cpu()).T * counts
        alpha = float(self.alpha)
        for name in ("weight", "bias"):
            values = folded[name].double().reshape(len(counts), -1)
            if self.has_branch:
                shared = counts @ values / counts.sum()
                state[f"shared_{name}"] = shared.float().view(state[f"shared_{name}"].shape)
                values = (values - alpha * shared) / (1 - alpha) if alpha < 1 else values
            means = members @ values / members.sum(1, keepdim=True)
            state[name] = means.float().view(state[name].shape)
        return state
