"""Components by name, in the batched model."""

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from helpers import CLASSES, assert_reads_nothing_back, batch_of, tiny_config
from torch import nn

from longtail.checkpoint.matching import load_weights
from longtail.checkpoint.weight_files import read_weights
from longtail.config import validate
from longtail.errors import UserError
from longtail.modeling import LongTailRCNN, build_model
from longtail.modeling.layout import to_channels_last

CPU = torch.device("cpu")


@BACKBONE_REGISTRY.register()
class TwoMaps(Backbone):
    def __init__(self, cfg, input_shape):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(input_shape.channels, 8, 8, 8), nn.Conv2d(8, 8, 2, 2)

    def forward(self, images):
        fine = self.fine(images)
        fine.view(len(fine), -1)  # as detectron2's contiguous tensors allow
        return {"fine": fine, "coarse": self.coarse(fine)}

    def output_shape(self):
        return {"fine": ShapeSpec(8, stride=8), "coarse": ShapeSpec(8, stride=16)}


def outside_config(levels=("fine", "coarse")):
    return tiny_config(
        {
            "MODEL.BACKBONE.NAME": "TwoMaps",
            "MODEL.FPN.IN_FEATURES": [],
            "MODEL.RPN.IN_FEATURES": levels,
            "MODEL.ROI_HEADS.IN_FEATURES": levels,
            "MODEL.ANCHOR_GENERATOR.SIZES": [[16]],
        }
    )


def test_a_registered_backbone_is_batched_and_takes_its_own_weights(tmp_path):
    cfg = outside_config()
    validate(cfg)
    assert_reads_nothing_back(cfg)
    model, pretrained = build_model(cfg, CLASSES), TwoMaps(cfg, ShapeSpec(3))
    torch.save(pretrained.state_dict(), tmp_path / "body.pth")
    load_weights(model, read_weights(str(tmp_path / "body.pth")), CLASSES, exactly=False)
    assert isinstance(model, LongTailRCNN) and model.backbone.fine.bias.equal(pretrained.fine.bias)
    sum(model.place(CPU).losses(batch_of((64, 96, 3))).values()).backward()
    assert model.backbone.coarse.weight.grad.any()


@pytest.mark.parametrize("levels", [["coarse", "fine"], ["p3"]])
def test_levels_that_are_no_pyramid_are_refused(levels):
    with pytest.raises(UserError, match=r"MODEL\.RPN\.IN_FEATURES"):
        build_model(outside_config(levels), CLASSES)


@pytest.mark.parametrize(
    "key",
    [
        "MODEL.META_ARCHITECTURE",
        "MODEL.BACKBONE.NAME",
        "MODEL.ROI_HEADS.NAME",
        "MODEL.ROI_BOX_HEAD.NAME",
        "MODEL.ROI_BOX_HEAD.CLASSIFIER.NAME",
        "MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME",
        "MODEL.ROI_MASK_HEAD.NAME",
    ],
)
def test_an_unknown_name_is_refused_with_its_key(key):
    with pytest.raises(UserError, match=f"{key} cannot be Absent.*import that plug-in"):
        validate(tiny_config({key: "Absent"}))


def test_giou_is_on_the_fast_path():
    keys = ("MODEL.RPN.BBOX_REG_LOSS_TYPE", "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE")
    assert_reads_nothing_back(tiny_config(dict.fromkeys(keys, "giou")))


def test_a_narrow_strided_convolution_has_the_right_gradient():
    """Left to oneDNN in channels-last, this one overruns a buffer on some processors."""
    conv, x = nn.Conv2d(4, 8, 1, stride=2), torch.randn(32, 4, 33, 32)
    (expected,) = torch.autograd.grad(conv(x).square().mean(), conv.weight)
    to_channels_last(conv)
    loss = conv(x.to(memory_format=torch.channels_last)).square().mean()
    torch.testing.assert_close(torch.autograd.grad(loss, conv.weight)[0], expected)
