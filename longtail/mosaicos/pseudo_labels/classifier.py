"""The image classifier that LORE asks, trained on the object-centric images themselves."""

import math
import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor, nn

from longtail.acceleration.device import autocast, choose_precision
from longtail.checkpoint.weight_files import IMAGENET_MEAN, IMAGENET_STD, read_file, read_weights
from longtail.console import Progress
from longtail.data.images import BrokenImage, ImageFile, resize
from longtail.data.loader import load_ahead
from longtail.data.object_centric import ObjectCentric
from longtail.distributed import GradientBuffer, summed_over_processes
from longtail.errors import UserError
from longtail.files import atomic_write
from longtail.modeling.backbones.timm import check_timm_name, timm_model

_NAME_KEY = "PSEUDO_LABELS.LORE.CLASSIFIER.NAME"


def check_classifier(settings: CfgNode) -> None:
    """For the start of a run, hours before the classifier is trained."""
    check_timm_name(_NAME_KEY, settings.NAME)
    if settings.WEIGHTS:  # only the network can tell whether they fit
        ImageClassifier(settings, 1, torch.float32)


class ImageClassifier(nn.Module):
    """Logits from BGR images [P, side, side, 3] of bytes."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: CfgNode, num_classes: int, precision: torch.dtype) -> None:
        super().__init__()
        self.network = timm_model(_NAME_KEY, settings.NAME, num_classes=num_classes)
        self.side, self.precision = settings.SIZE, precision
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN) * 255)
        self.register_buffer("std", torch.tensor(IMAGENET_STD) * 255)
        if settings.WEIGHTS:
            self._load_body(settings.WEIGHTS)

    def _load_body(self, name: str) -> None:
        own, state = self.network.state_dict(), read_weights(name).state
        fitting = {k: v for k, v in state.items() if k in own and v.shape == own[k].shape}
        missing = self.network.load_state_dict(fitting, strict=False).missing_keys
        if len([key for key in missing if "num_batches_tracked" not in key]) > 2:  # the last layer
            raise UserError(f"PSEUDO_LABELS.LORE.CLASSIFIER.WEIGHTS {name} does not fit its NAME.")

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def forward(self, images: Tensor) -> Tensor:
        normalized = (images.flip(3) - self.mean) / self.std
        with autocast(self.device, self.precision):
            return self.network(normalized.permute(0, 3, 1, 2)).float()


@dataclass(frozen=True)
class _Crops:
    """Batches of random crops, by step. Broken images are left out; labelling names them."""

    images: ObjectCentric
    side: int
    batch_size: int
    steps_an_epoch: int
    rank: int
    shares: int

    def __call__(self, step: int) -> tuple[Tensor, Tensor]:
        epoch, position = divmod(step, self.steps_an_epoch)
        order = np.random.default_rng([0, epoch]).permutation(len(self.images))
        rng, crops, labels = np.random.default_rng([1, step, self.rank]), [], []
        for index in order[position * self.batch_size :][: self.batch_size][
            self.rank :: self.shares
        ]:
            try:
                pixels = ImageFile.open(os.fsdecode(self.images.paths[index])).pixels()
            except BrokenImage:
                continue
            share = np.sqrt(rng.uniform(0.25, 1)) * rng.uniform(0.75, 1, 2)
            size = np.ceil(share * pixels.shape[:2]).astype(int)
            (y, x), flip = (
                rng.integers(0, pixels.shape[:2] - size + 1),
                rng.choice([1, -1]),
            )
            crops.append(
                resize(pixels[y : y + size[0], x : x + size[1]], (self.side, self.side))[:, ::flip]
            )
            labels.append(self.images.labels[index])
        return torch.from_numpy(np.array(crops)), torch.tensor(labels)


def train_classifier(
    cfg: CfgNode, images: ObjectCentric, num_classes: int, device: torch.device, path: Path
) -> ImageClassifier:
    """All processes train it. The first saves it to `path` as it goes, and all load that."""
    settings = cfg.PSEUDO_LABELS.LORE.CLASSIFIER
    torch.manual_seed(0)
    model = ImageClassifier(settings, num_classes, choose_precision(cfg, device))
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    _train(model, settings, images, cfg.DATALOADER.NUM_WORKERS, path)
    comm.synchronize()
    model.load_state_dict(read_file(path)["model"])
    return model.eval()


def _train(
    model: ImageClassifier, settings: CfgNode, images: ObjectCentric, workers: int, path: Path
) -> None:
    """ImageNet's usual recipe: SGD, at a rate that falls tenfold after each third."""
    size = min(settings.IMS_PER_BATCH, len(images))
    world = comm.get_world_size()
    shares = max(min(world, size // 2), 1)  # batch norm needs two images in each
    crops = _Crops(images, model.side, size, len(images) // size, comm.get_rank() % shares, shares)
    length, first = settings.EPOCHS * crops.steps_an_epoch, 0
    optimizer = torch.optim.SGD(model.parameters(), settings.BASE_LR, 0.9, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(enabled=model.precision == torch.float16)
    if path.exists():
        saved = read_file(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    comm.synchronize()  # all have read the same file
    gradients = GradientBuffer(model.parameters())

    steps, progress = range(first, length), Progress("Training LORE's classifier", length - first)
    with closing(load_ahead(crops, steps, workers, model.device)) as loader:
        for step, (pixels, labels) in zip(steps, loader, strict=True):
            optimizer.param_groups[0]["lr"] = settings.BASE_LR * 0.1 ** (3 * step // length)
            loss = F.cross_entropy(model(pixels.to(model.device)), labels.to(model.device))
            gradients.zero()
            scaler.scale(loss / world).backward()
            gradients.sum_over_processes()
            scaler.step(optimizer)
            scaler.update()
            progress.advance()
            if (step + 1) % 500 == 0 or step + 1 == length:
                if not math.isfinite(summed_over_processes(loss.detach()).item()):
                    raise UserError(
                        "LORE's classifier diverged. Lower PSEUDO_LABELS.LORE.CLASSIFIER.BASE_LR."
                    )
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                if comm.is_main_process():
                    with atomic_write(path) as file:
                        torch.save(state | {"step": step + 1}, file)
