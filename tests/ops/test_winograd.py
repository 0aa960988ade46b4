"""Winograd's convolution against the direct one."""

from unittest.mock import patch

import torch
import torch.nn.functional as F
from helpers import batch_of, enliven, tiny_config
from hypothesis import given
from hypothesis import strategies as st

from longtail.modeling import LongTailRCNN, convolutions
from longtail.ops import winograd

sides = st.integers(1, 19)


@given(st.integers(1, 4), sides, sides, st.sampled_from([1, 5, 256]), st.booleans())
def test_outputs_and_gradients(images, height, width, tiles_at_once, has_bias):
    torch.manual_seed(height * width)
    shapes = [(images, 3, height, width), (2, 3, 3, 3), *([(2,)] if has_bias else [])]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    x, weight, bias = (*inputs, None)[:3]
    direction = torch.randn(images, 2, height, width)
    with patch.object(winograd, "_TILES_AT_ONCE", tiles_at_once):
        ours, direct = (
            (y, *torch.autograd.grad(y, inputs, direction))
            for y in (winograd.winograd_conv(x, weight, bias), F.conv2d(x, weight, bias, padding=1))
        )
    torch.testing.assert_close(ours, direct, atol=2e-4, rtol=1e-4)


def test_the_model_has_the_same_losses_and_gradients_with_it(monkeypatch):
    model, batch = enliven(LongTailRCNN(tiny_config())), batch_of((64, 90, 3), (50, 64, 2))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def outcome():
        torch.manual_seed(1)
        losses = model.losses(batch)
        return losses, torch.autograd.grad(sum(losses.values()), trained)

    direct = outcome()
    monkeypatch.setattr(winograd, "_MIN_CHANNELS", 1)
    monkeypatch.setattr(winograd, "_MIN_TILES", 1)
    with patch.object(convolutions, "winograd_conv", wraps=winograd.winograd_conv) as used:
        torch.testing.assert_close(outcome(), direct, atol=1e-3, rtol=1e-3)
    assert used.call_count > 10
