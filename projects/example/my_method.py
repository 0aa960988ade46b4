"""One of each kind of component, from outside the package. docs/extending.md walks through it.

python projects/example/my_method.py train --config-file projects/example/my_method.yaml ...
"""

import numpy as np
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from torch import Tensor, nn

from longtail.cli import main
from longtail.config import add_keys
from longtail.data.samplers import SAMPLER_REGISTRY, Sampler
from longtail.data.sources import Scenes, Source
from longtail.data.transforms import TRANSFORM_REGISTRY, Context, Transform
from longtail.modeling import (
    CLASSIFICATION_LOSS_REGISTRY,
    CLASSIFIER_REGISTRY,
    ClassificationLoss,
    Labels,
)
from longtail.structures.batch import Sample
from longtail.structures.classes import Classes

add_keys({"MODEL.ROI_BOX_HEAD.CLS_LOSS.FOCAL.GAMMA": 2.0, "INPUT.NOISE_STD": 8.0})


@CLASSIFICATION_LOSS_REGISTRY.register()
class Focal(ClassificationLoss):
    def __init__(self, classes: Classes, *, gamma: float) -> None:
        super().__init__(classes)
        self.gamma = gamma

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        errors = F.cross_entropy(logits, labels.classes, reduction="none")
        doubt = (1 - (-errors).exp()).clamp(min=1e-6)  # a root has no gradient at 0
        return labels.mean(doubt**self.gamma * errors)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)[..., :-1]


@CLASSIFIER_REGISTRY.register()
class UnitWeights(nn.Linear):
    """Gives every class's weights the same length, so that frequent classes' cannot grow."""

    def __init__(
        self, cfg: CfgNode, in_features: int, num_logits: int, initial_bias: float
    ) -> None:
        super().__init__(in_features, num_logits)
        nn.init.constant_(self.bias, initial_bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, F.normalize(self.weight), self.bias)


@ROI_BOX_HEAD_REGISTRY.register()
class GatedHead(nn.Module):
    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        super().__init__()
        self.in_features = input_shape.channels * input_shape.height * input_shape.width
        self.output_shape = ShapeSpec(channels=cfg.MODEL.ROI_BOX_HEAD.FC_DIM)
        self.fc = nn.Linear(self.in_features, 2 * self.output_shape.channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.glu(self.fc(x.view(-1, self.in_features)))


@TRANSFORM_REGISTRY.register()
class Noise(Transform):
    def __init__(self, cfg: CfgNode, source: Source) -> None:
        self.std = cfg.INPUT.NOISE_STD

    def __call__(self, sample: Sample, context: Context) -> Sample:
        noisy = sample.image + context.rng.normal(0, self.std, sample.image.shape)
        return sample._replace(image=noisy.clip(0, 255).astype(np.uint8))


@SAMPLER_REGISTRY.register()
class CrowdedScenes(Sampler):
    """Draws an image more often the more objects it has."""

    def __init__(self, cfg: CfgNode, scenes: Scenes) -> None:
        images, _ = scenes.objects()
        self.factors = np.sqrt(np.bincount(images, minlength=len(scenes)).clip(1))


if __name__ == "__main__":
    main()
