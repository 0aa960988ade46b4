"""The comparison of a fast form with a plain one, in half precision."""

import pytest
import torch
from torch import nn

from longtail.acceleration.comparing import Disagreement, compare
from longtail.ops import scale_gradient


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_allows_other_rounding_and_catches_a_wrong_gradient(dtype):
    layer, x = nn.Linear(16, 16), torch.randn(4096, 16, dtype=dtype, requires_grad=True)

    def loss(x):
        return layer(x).relu().float().mean() * 1e-3  # whose gradient is below fp16's range

    def rounded_otherwise(x):
        return (x @ layer.weight.T + layer.bias).relu().float().mean() * 1e-3

    with torch.autocast("cpu", dtype):
        compare(rounded_otherwise, loss, [x], layer)
        with pytest.raises(Disagreement, match="the gradient of input 0"):
            compare(lambda x: loss(scale_gradient(x, -1)), loss, [x], layer)
