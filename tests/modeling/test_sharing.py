import pytest
import torch
from helpers import CLASSES

from longtail.errors import UserError
from longtail.modeling import SharedLinear, Sharing
from longtail.structures.classes import Classes


@pytest.mark.parametrize(
    ("sharing", "groups"),
    [
        (Sharing(alpha=0.5), "a b c d e f"),
        (Sharing(group_by="count", num_groups=2), "abc def"),
        (Sharing(group_by="count", num_groups=4), "ab c de f"),
        (Sharing(group_by="count", num_groups=100), "a b c d e f"),
        (Sharing(group_by="scale", num_groups=3), "af bd ce"),
        (Sharing(merge=["r"]), "a b c d ef"),
        (Sharing(merge=["r", "c"]), "a b cd ef"),
        (Sharing(merge=["rc"]), "a b cdef"),
        (Sharing(merge=["rcf"]), "abcdef"),
    ],
)
def test_which_classes_share_a_head(sharing, groups):
    heads = sharing.heads(CLASSES)
    members = [
        "".join(n for n, h in zip("abcdef", heads, strict=True) if h == head)
        for head in range(max(heads) + 1)
    ]
    assert sorted(members) == groups.split()


def test_grouping_needs_counts():
    with pytest.raises(UserError, match="MERGE"):
        Sharing(merge=["r"]).heads(Classes.uncounted(CLASSES.categories))


def lively(sharing):
    layer = SharedLinear((8,), 4, CLASSES, sharing)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


def outputs(layer):
    x = torch.randn(6, 3, 8, generator=torch.Generator().manual_seed(0))
    return x, layer(x, torch.arange(6))


def test_the_output_is_the_papers_mixture():
    layer = lively(Sharing(alpha=0.3, merge=["r"]))
    x, found = outputs(layer)
    for label, head in enumerate(layer.heads):
        own = x[label] @ layer.weight.view(-1, 4, 8)[head].T + layer.bias.view(-1, 4)[head]
        shared = x[label] @ layer.shared_weight.T + layer.shared_bias
        torch.testing.assert_close(found[label], 0.3 * shared + 0.7 * own)


@pytest.mark.parametrize(
    "sharing", [Sharing(0.5), Sharing(1.0), Sharing(0.2, "scale", 2), Sharing(merge=["rcf"])]
)
def test_folding_keeps_the_outputs(sharing):
    layer, plain = lively(sharing), lively(Sharing())
    plain.load_state_dict(layer.fold(layer.state_dict()))
    torch.testing.assert_close(outputs(plain), outputs(layer))


@pytest.mark.parametrize("alpha", [0.2, 0.5, 0.8])
def test_a_class_specific_layer_unfolds_into_a_branch_with_the_same_outputs(alpha):
    layer, plain = lively(Sharing(alpha)), lively(Sharing())
    layer.load_state_dict(layer.unfold(plain.state_dict()))
    torch.testing.assert_close(outputs(layer), outputs(plain), atol=1e-4, rtol=0)
    counts = torch.tensor(CLASSES.instance_counts).float()
    torch.testing.assert_close(
        layer.shared_bias.data, counts @ plain.bias.data.view(6, 4) / counts.sum()
    )
