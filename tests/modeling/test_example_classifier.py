import io

import torch

from longtail.modeling.decoupled.classifier import ExampleClassifier
from longtail.modeling.decoupled.descriptors import SHAPE_CHANNELS, gradient_histograms
from longtail.modeling.decoupled.examples import BACKGROUND, Examples
from longtail.modeling.decoupled.fitting import class_sums, discriminant, shrunk_precision
from longtail.modeling.refiner import Views

WIDTH = 16


def examples_of(labels, by_tokens=1.0, by_shape=0.0):
    """Noise round a centre for each class. The arguments say how far apart the centres are."""
    labels, count = torch.as_tensor(labels), len(labels)
    tokens = by_tokens * torch.eye(WIDTH)[labels] + 0.1 * torch.randn(count, WIDTH)
    shapes = by_shape * torch.eye(SHAPE_CHANNELS)[labels] + 0.1 * torch.randn(count, SHAPE_CHANNELS)
    no = torch.zeros(count, dtype=torch.bool)
    return Examples(tokens, shapes.half(), labels, torch.arange(count) // 4, ~no, no)


def fitted(num_classes, examples):
    classifier = ExampleClassifier(num_classes, WIDTH)
    classifier.fit(examples, torch.full((num_classes,), 20.0))
    return classifier


def chances(classifier, examples):
    return classifier(examples.tokens, examples.shapes.float())


def test_it_trusts_the_head_that_tells_the_classes_apart():
    for spread in ((1.0, 0.0), (0.0, 2.0)):
        classifier = fitted(3, examples_of([0, 1, 2] * 20, *spread))
        tested = examples_of([0, 1, 2] * 10, *spread)
        assert chances(classifier, tested).argmax(1).equal(tested.labels)


def test_a_class_of_one_example_is_not_drowned_by_its_own_noise():
    labels = torch.tensor([0] * 500 + [1])
    rows, tested = (
        torch.randn(len(y), 200) + 9 * torch.eye(200)[y] for y in (labels, labels * 0 + 1)
    )
    by_shape = discriminant(*class_sums(rows, labels, 2), shrunk_precision(rows, labels, 2))
    assert by_shape(tested).argmax(1).float().mean() > 0.9


def test_the_background_and_a_class_with_no_examples_get_no_score():
    classifier = fitted(3, examples_of([0, 1, BACKGROUND] * 20))
    found = chances(classifier, examples_of([0, BACKGROUND]))
    assert found[0, 0] > 0.9 and found[1].sum() < 0.1 and not found[:, 2].any()


def test_one_class_and_one_example_are_enough():
    classifier = fitted(1, examples_of([0, BACKGROUND, BACKGROUND]))
    found = chances(classifier, examples_of([0, BACKGROUND]))
    assert found[0, 0] > 0.5 > found[1, 0]


def test_another_model_takes_its_classes_by_place_and_fine_tuning_keeps_those_it_lacks():
    first, second = fitted(3, examples_of([0, 1, 2, BACKGROUND] * 15)), ExampleClassifier(3, WIDTH)
    second.load_state_dict(second.adapt(first.state_dict(), torch.tensor([2, -1, 0])))
    tested = examples_of([2, 5, 0])
    assert chances(second, tested).argmax(1)[::2].tolist() == [0, 2]
    new = examples_of([5, BACKGROUND] * 10)
    second.fit(new._replace(labels=new.labels.clamp(max=1)), torch.full((3,), 10.0))
    assert chances(second, tested).argmax(1).tolist() == [0, 1, 2]
    assert second.example_labels.add(1).bincount().tolist() == [10, 15, 10, 15]


def test_what_it_keeps_of_1203_classes_is_under_50_megabytes():
    labels = torch.cat([torch.arange(1203).repeat(60), torch.full((20_000,), BACKGROUND)])
    kept = Examples(torch.randn(len(labels), 4), *[labels] * 5).thinned(1203)
    classifier, file = ExampleClassifier(1203, 384), io.BytesIO()
    classifier.examples = torch.zeros(len(kept.labels), 384, dtype=torch.int8)
    classifier.example_labels = kept.labels
    torch.save(classifier.state_dict(), file)
    assert len(kept.labels.unique()) == 1204 and file.tell() < 50e6


def test_a_mirror_image_has_other_histograms_and_a_darker_one_the_same():
    arrow = torch.ones(40, 40).triu().expand(1, 4, -1, -1)

    def described(pixels):
        views = Views(pixels, torch.tensor([[40, 40]]), *[None] * 5)
        return gradient_histograms(views, torch.tensor([[[4.0, 4, 36, 36]]]))[0, 0]

    assert described(arrow) @ described(arrow * 0.5 - 1) > 0.98
    assert described(arrow) @ described(arrow.flip(3)) < 0.3
