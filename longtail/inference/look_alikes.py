"""Finding new examples that look like another class, and classes that cannot be told apart."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy

import torch
from torch import Tensor

from longtail.errors import some
from longtail.modeling.decoupled.classifier import ExampleClassifier
from longtail.modeling.decoupled.examples import Examples

_FOLDS = 3
_SURE = 0.5  # the probability from which another class is worth a word
_CONFUSED, _MIN_MISTAKES = 0.3, 2  # the share and number of a class's examples


def look_alikes(
    classifier: ExampleClassifier, examples: Examples, files: Sequence[str], names: Sequence[str]
) -> Iterator[str]:
    """A sentence for each finding. `classifier` has not learned the `examples`, and is left so."""
    classifier = deepcopy(classifier).cpu()
    objects, guesses = _held_out_guesses(classifier, examples)
    labels = objects.labels.tolist()
    confused = _confusions(labels, guesses.tolist())
    for first, second in sorted({tuple(sorted(pair)) for pair in confused}):
        yield f"{names[first]} and {names[second]} cannot be told apart. Are they one class?"

    strays: dict[tuple[int, int], list[str]] = {}
    for label, guess, image in zip(labels, guesses.tolist(), objects.images.tolist(), strict=True):
        if guess != label and (label, guess) not in confused:
            strays.setdefault((label, guess), []).append(files[image])
    for (label, guess), paths in sorted(strays.items()):
        yield f"Given as {names[label]}, and more like {names[guess]}: {some(sorted(set(paths)))}."


def _held_out_guesses(classifier: ExampleClassifier, examples: Examples) -> tuple[Examples, Tensor]:
    """The objects, and what each is taken for when its image is left out."""
    objects = examples.only(examples.is_object)
    guesses = objects.labels.clone()
    for fold in range(_FOLDS):
        tested, taught = objects.images % _FOLDS == fold, examples.images % _FOLDS != fold
        if not tested.any():
            continue
        trial = deepcopy(classifier)
        if taught.any():
            trial.learn(examples.only(taught))
        own = objects.only(tested)
        chances = trial(own.tokens, own.shapes.float())
        sureness, best = (chances / chances.sum(1, True).clamp(min=1e-20)).max(1)
        can_tell = (trial.shape_counts[own.labels] > 0) & (sureness > _SURE)
        guesses[tested] = torch.where(can_tell, best, own.labels)
    return objects, guesses


def _confusions(labels: Sequence[int], guesses: Sequence[int]) -> set[tuple[int, int]]:
    totals, pairs = Counter(labels), Counter(zip(labels, guesses, strict=True))
    return {
        (label, guess)
        for (label, guess), count in pairs.items()
        if label != guess and count >= max(_CONFUSED * totals[label], _MIN_MISTAKES)
    }
