"""All that training and inference know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from longtail.structures.batch import Batch
from longtail.structures.detections import Detections

Losses = dict[str, Tensor]


class DetectionModel(nn.Module, ABC):
    has_fast_path = False
    """Whether its shapes are fixed and it reads nothing back, so that it can be captured."""
    progress: Tensor
    """The share of the stage that is done, which the trainer sets."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("progress", torch.zeros(()), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.progress.device

    @property
    def network(self) -> nn.Module:
        """The module whose state dict a checkpoint holds."""
        return self

    def place(self, device: torch.device) -> Self:
        """Moves the model to a device, in the memory layout that suits it."""
        return self.to(device)

    @property
    @abstractmethod
    def size_divisibility(self) -> int:
        """What the height and width of a batch must be multiples of."""

    @abstractmethod
    def losses(self, batch: Batch) -> Losses:
        """Scalars whose sum is minimised."""

    @abstractmethod
    def detect(
        self, batch: Batch, floors: Tensor | None = None, masks: bool = True, min_score: float = 0
    ) -> Detections:
        """`floors` [B, classes] are score thresholds that replace the maximum of detections."""

    def calibrate(self, batches: Iterable[Batch]) -> None:
        """May read training images before a stage's first step. All processes call it together."""

    def fit(self, batches: Iterable[Batch]) -> None:
        """The same before each evaluation and after the last step, for what takes no gradient.

        Object-centric images follow the annotated ones, in batches that are `is_pseudo`.
        """

    def train_only(self, parts: Sequence[str]) -> None:
        """If there are any `parts`, freezes the parameters whose names contain none of them."""
        for name, parameter in self.network.named_parameters():
            if parts and not any(part in name for part in parts):
                parameter.requires_grad_(False)

    def take_metrics(self) -> dict[str, float]:
        """What to log besides the losses, since the last call. All processes call it together."""
        return {}
