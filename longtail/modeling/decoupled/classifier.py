"""A classifier that keeps its examples, so that it can be fitted again with more of them.

One linear head reads a box's pooled tokens, and another its gradient histograms. Held-out training
images decide how much each counts. Shapes: C classes, N examples, D and S channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longtail.modeling.decoupled import fitting
from longtail.modeling.decoupled.descriptors import SHAPE_CHANNELS
from longtail.modeling.decoupled.examples import BACKGROUND, Examples

_FOLDS = 3
_MAX_HELD_OUT = 4000  # rows of a fold
_FEWEST_OBJECTS = 10  # a class with fewer weighs as if it had so many
_HEAD_START = 150  # objects; it makes up for a class that the localiser was not trained on
_PER_CLASS = ("object_counts", "shape_sums", "shape_counts", "shape_weight", "shape_bias")


class ExampleClassifier(nn.Module):
    centre: Tensor  # [D], the mean object, from which tokens are measured
    examples: Tensor  # [N, D], directions from the centre, in 8 bits
    example_labels: Tensor  # [N]
    object_counts: Tensor  # [C], the objects and object-centric images behind each class's examples
    token_weight: Tensor  # [C + 1, D]; the last row is the background's
    token_bias: Tensor
    shape_sums: Tensor  # [C, S]
    shape_counts: Tensor  # [C]
    shape_precision: Tensor  # [S, S]
    shape_weight: Tensor  # [C, S]
    shape_bias: Tensor
    mix: Tensor  # [2], the weights of the two heads

    def __init__(self, num_classes: int, width: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        buffers = {
            "centre": torch.zeros(width),
            "examples": torch.zeros(0, width, dtype=torch.int8),
            "example_labels": torch.zeros(0, dtype=torch.long),
            "object_counts": torch.zeros(num_classes),
            "token_weight": torch.zeros(num_classes + 1, width),
            "token_bias": torch.full((num_classes + 1,), fitting.NEVER),
            "shape_sums": torch.zeros(num_classes, SHAPE_CHANNELS),
            "shape_counts": torch.zeros(num_classes),
            "shape_precision": torch.zeros(SHAPE_CHANNELS, SHAPE_CHANNELS),
            "shape_weight": torch.zeros(num_classes, SHAPE_CHANNELS),
            "shape_bias": torch.zeros(num_classes),
            "mix": torch.tensor([1.0, 0.0]),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value)

    @property
    def is_fitted(self) -> bool:
        return len(self.examples) > 0

    def directions(self, tokens: Tensor) -> Tensor:
        return F.normalize(tokens - self.centre.to(tokens.device), dim=-1)

    def forward(self, tokens: Tensor, shapes: Tensor) -> Tensor:
        """Each class's probability [..., C]. What they lack to 1 is the background's."""
        by_tokens = F.linear(self.directions(tokens), self.token_weight, self.token_bias)
        by_shape = F.linear(shapes, self.shape_weight, self.shape_bias)
        mixed = self.mix[0] * by_tokens[..., :-1] + self.mix[1] * by_shape
        mixed = torch.where(self.shape_counts > 0, mixed, -1e9)
        return by_tokens.softmax(-1)[..., :-1].sum(-1, True) * mixed.softmax(-1)

    def fit(self, examples: Examples, object_counts: Tensor) -> None:
        """From a training set. A class that it has no example of keeps those that it had."""
        objects = examples.only(examples.labels != BACKGROUND)
        is_replaced = torch.isin(torch.arange(self.num_classes), objects.labels).to(self.mix.device)
        keep = ~torch.cat([is_replaced, is_replaced.new_ones(1)])[self.example_labels]
        self.examples, self.example_labels = self.examples[keep], self.example_labels[keep]
        for name in _PER_CLASS:
            self.get_buffer(name)[is_replaced] = 0
        shapes = objects.shapes.float()
        self.shape_precision.copy_(
            fitting.shrunk_precision(shapes, objects.labels, self.num_classes)
        )
        self.mix.copy_(self._held_out_mix(examples, _class_weights(object_counts)))
        self._add(examples, object_counts)

    def learn(self, examples: Examples) -> None:
        """From more examples. The result does not depend on the order in which they came."""
        counts = examples.labels[examples.is_object].bincount(minlength=self.num_classes)
        self._add(examples.thinned(), counts + _HEAD_START * (self.object_counts.cpu() == 0))

    def _add(self, examples: Examples, object_counts: Tensor) -> None:
        device, objects = self.mix.device, examples.only(examples.labels != BACKGROUND)
        rows = self.directions(examples.tokens)
        rows = (rows * (127 / rows.abs().amax(1, True).clamp(min=1e-6))).round().to(torch.int8)
        self.examples = torch.cat([self.examples, rows.to(device)])
        self.example_labels = torch.cat([self.example_labels, examples.labels.to(device)])
        sums, counts = fitting.class_sums(objects.shapes.float(), objects.labels, self.num_classes)
        self.object_counts += (object_counts * (counts > 0)).to(device)
        self.shape_sums += sums.to(device)
        self.shape_counts += counts.to(device)

        weights = _class_weights(self.object_counts.cpu())
        by_tokens = fitting.softmax_regression(self.kept_rows(), self.example_labels.cpu(), weights)
        self.token_weight, self.token_bias = (part.to(device) for part in by_tokens)
        statistics = self.shape_sums, self.shape_counts, self.shape_precision
        by_shape = fitting.discriminant(*(part.cpu() for part in statistics))
        self.shape_weight, self.shape_bias = (part.to(device) for part in by_shape)

    def kept_rows(self) -> Tensor:
        """The kept examples as unit vectors [N, D], on the CPU."""
        return F.normalize(self.examples.cpu().float(), dim=1)

    def _held_out_mix(self, examples: Examples, class_weights: Tensor) -> Tensor:
        rows, shapes, labels = self.directions(examples.tokens), examples.shapes, examples.labels
        count, is_class, held_out = self.num_classes, labels != BACKGROUND, []
        for fold in range(_FOLDS):
            taught = (examples.images % _FOLDS != fold) | examples.is_object_centric
            own = taught & is_class
            sums, counts = fitting.class_sums(shapes[own].float(), labels[own], count)
            tested = (~taught & is_class & (counts[labels] > 0)).nonzero()[:, 0]
            tested = tested[:: len(tested) // _MAX_HELD_OUT + 1]
            if len(tested) and counts.count_nonzero() > 1:
                precision = fitting.shrunk_precision(shapes[own].float(), labels[own], count)
                by_shape = fitting.discriminant(sums, counts, precision)(shapes[tested].float())
                by_tokens = fitting.softmax_regression(rows[taught], labels[taught], class_weights)
                logits = torch.stack([by_tokens(rows[tested])[:, :-1], by_shape], -1)
                held_out.append((logits, labels[tested], (counts > 0).expand(len(tested), -1)))
        if not held_out:
            return torch.tensor([1.0, 0.0])
        return fitting.mixing_weights(*map(torch.cat, zip(*held_out, strict=True)))

    def adapt(self, saved: dict[str, Tensor], places: Tensor) -> dict[str, Tensor]:
        """Makes room for another classifier's state, and returns that state for its own classes.

        `places` [C] says where each of its classes is among the other's, or has -1.
        """
        own, is_known = (
            {name: value.cpu() for name, value in self.state_dict().items()},
            places >= 0,
        )
        adapted = dict(saved)
        for name in (*_PER_CLASS, "token_weight", "token_bias"):
            adapted[name] = rows = own[name].clone()
            rows[: self.num_classes][is_known] = saved[name][places[is_known]]
            if len(rows) > self.num_classes:
                rows[-1] = saved[name][-1]
        renumbered = torch.full((len(saved["object_counts"]) + 1,), BACKGROUND - 1)
        renumbered[places[is_known]], renumbered[BACKGROUND] = is_known.nonzero()[:, 0], BACKGROUND
        labels = renumbered[saved["example_labels"]]
        keep = (labels >= BACKGROUND) & is_known.any()
        adapted["examples"], adapted["example_labels"] = saved["examples"][keep], labels[keep]
        self.examples = torch.empty_like(adapted["examples"], device=self.mix.device)
        self.example_labels = torch.empty_like(adapted["example_labels"], device=self.mix.device)
        return adapted


def _class_weights(object_counts: Tensor) -> Tensor:
    return object_counts.clamp(min=_FEWEST_OBJECTS).sqrt()
