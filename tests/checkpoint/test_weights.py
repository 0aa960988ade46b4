"""Loading weights from every kind of file."""

import json
import pickle
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pytest
import timm
import torch
import torchvision
from detectron2.modeling import GeneralizedRCNN
from helpers import CLASSES, assert_same_detections, enliven, random_record, tiny_config
from safetensors.torch import save_file

from longtail.checkpoint.matching import load_weights
from longtail.checkpoint.models import adopt_settings
from longtail.checkpoint.weight_files import read_weights
from longtail.config import load_config
from longtail.errors import UserError
from longtail.modeling import build_model

CPU = torch.device("cpu")


def loaded(cfg, path, exactly=False):
    weights = read_weights(str(path))
    adopt_settings(cfg, weights)
    model = build_model(cfg, CLASSES)
    load_weights(model, weights, CLASSES, exactly)
    return model.eval()


def lively(network):
    for name, value in network.state_dict().items():
        if "running" in name:
            value.normal_(float("var" in name), 0.05)
    return network.eval()


@pytest.mark.parametrize(
    ("network", "recipe", "file"),
    [("resnet18", "parts/r18_small", "a.pth"), ("resnet50", "parts/r50_fpn", "b.safetensors")],
)
@torch.no_grad()
def test_a_torchvision_resnet_gives_its_own_features(network, recipe, file, tmp_path):
    theirs = lively(torchvision.models.get_model(network))
    (torch.save if file.endswith("pth") else save_file)(theirs.state_dict(), tmp_path / file)
    cfg = load_config(recipe)
    model, rgb = (
        loaded(cfg, tmp_path / file),
        torch.randint(0, 256, (1, 64, 64, 3), dtype=torch.uint8),
    )
    x = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(
        rgb.permute(0, 3, 1, 2) / 255
    )
    expected = torch.nn.Sequential(*list(theirs.children())[:-2])(x)
    found = model.backbone.bottom_up(model.normalize(rgb, torch.tensor([[64, 64]])))["res5"]
    assert cfg.INPUT.FORMAT == "RGB" and (found - expected).norm() < 1e-4 * expected.norm()


@torch.no_grad()
def test_a_timm_name_brings_a_swin_and_its_normalisation(tmp_path, monkeypatch):
    theirs = timm.create_model("swin_tiny_patch4_window7_224").eval()
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.2] * 3}})
    )
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name: tmp_path / name)
    cfg = load_config("lvis_v1/cascade_swin_t_seesaw_2x")
    ours, x = loaded(cfg, cfg.MODEL.WEIGHTS).backbone.bottom_up.model, torch.randn(1, 3, 224, 224)
    assert cfg.MODEL.PIXEL_STD == [51] * 3
    # The last stage differs: at 224 pixels, timm's does not shift its windows.
    found, expected = (
        net.forward_intermediates(x, intermediates_only=True)[:3] for net in (ours, theirs)
    )
    torch.testing.assert_close(found, expected)


def vit_config(name, freeze_at=0):
    backbone = {"NAME": "build_vit_pyramid_backbone", "FREEZE_AT": freeze_at}
    return tiny_config({"MODEL.BACKBONE": backbone, "MODEL.TIMM.NAME": name})


# With a class token, with patches of 14 pixels, and with a register token and an attention pool.
@pytest.mark.parametrize("name", ["test_vit", "vit_small_patch14_dinov2", "test_vit2", "test_vit3"])
@torch.no_grad()
def test_a_vit_gives_its_own_features_at_stride_16(name, tmp_path):
    theirs = timm.create_model(name).eval()
    for key, value in theirs.named_parameters():
        if value.dim() == 1 or "token" in key:  # which start as constants
            value.normal_(0, 0.5)
    save_file(theirs.state_dict(), tmp_path / "vit.safetensors")
    ours = loaded(vit_config(name), tmp_path / "vit.safetensors").backbone.bottom_up
    side, grid = theirs.patch_embed.img_size[0], theirs.patch_embed.grid_size[0]
    x = torch.randn(1, 3, 16 * grid, 16 * grid)
    tokens = theirs.forward_features(torch.nn.functional.interpolate(x, side, mode="bilinear"))
    found = ours(x)["res4"].flatten(2).transpose(1, 2)
    torch.testing.assert_close(found, tokens[:, theirs.num_prefix_tokens :], atol=1e-4, rtol=1e-3)
    shapes = [tuple(level.shape[2:]) for level in ours(torch.randn(1, 3, 64, 96)).values()]
    assert shapes == [(16, 24), (8, 12), (4, 6), (2, 3)]


@pytest.mark.parametrize(("freeze_at", "blocks"), [(0, 12), (1, 12), (3, 6), (5, 0)])
def test_a_vit_freezes_by_quarters(freeze_at, blocks):
    cfg = vit_config("vit_tiny_patch16_224", freeze_at)
    body = build_model(cfg, CLASSES).backbone.bottom_up
    assert sum(block.norm1.weight.requires_grad for block in body.model.blocks) == blocks
    assert body.model.pos_embed.requires_grad == (freeze_at == 0)
    assert all(p.requires_grad for p in body.rescale.parameters())


@pytest.mark.parametrize("name", ["resnet18", "vit_tiny_r_s16_p8_224", "vit_smal"])
def test_what_is_no_plain_vit_is_refused(name):
    with pytest.raises(UserError, match=r"MODEL\.TIMM\.NAME"), torch.device("meta"):
        build_model(vit_config(name), CLASSES)


def stock_model(settings=None):
    return enliven(GeneralizedRCNN(tiny_config(settings))).eval()


@pytest.mark.parametrize("suffix", ["pth", "pkl"])
@torch.no_grad()
def test_a_stock_checkpoint_starts_a_cab_run_with_unchanged_outputs(suffix, tmp_path):
    stock, path = stock_model(), tmp_path / f"model.{suffix}"
    if suffix == "pth":
        torch.save({"model": stock.state_dict(), "iteration": 9}, path)
    else:
        state = {key: value.numpy() for key, value in stock.state_dict().items()}
        path.write_bytes(pickle.dumps({"model": state, "__author__": "Detectron2 Model Zoo"}, 2))
    cab = {f"MODEL.{head}.SHARING.ALPHA": 0.5 for head in ("ROI_BOX_HEAD", "ROI_MASK_HEAD")}
    ours, inputs = loaded(tiny_config(cab), path, exactly=True), [random_record(96, 128, 0)]
    assert_same_detections(ours(inputs)[0]["instances"], stock(inputs)[0]["instances"])


def test_a_caffe2_backbone_loads(tmp_path):
    resnet, blobs = stock_model().backbone.bottom_up, {}
    branches = {
        "conv1": "branch2a",
        "conv2": "branch2b",
        "conv3": "branch2c",
        "shortcut": "branch1",
    }
    for name, module in resnet.named_modules():
        if isinstance(module, torch.nn.Conv2d):
            *block, last = name.split(".")
            old = "conv1" if block == ["stem"] else "_".join([*block, branches[last]])
            norm = "res_conv1" if block == ["stem"] else old
            values = {
                f"{old}_w": module.weight,
                f"{norm}_bn_s": module.norm.weight,
                f"{norm}_bn_b": module.norm.bias,
            }
            blobs |= {key: value.detach().numpy() for key, value in values.items()}
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs | {"fc1000_b": blobs["conv1_w"]}, 2))
    ours = loaded(tiny_config(), tmp_path / "R-50.pkl").backbone.bottom_up
    assert ours.res4[2].conv3.weight.equal(resnet.res4[2].conv3.weight)
    assert ours.stem.conv1.norm.bias.equal(resnet.stem.conv1.norm.bias)


def test_a_detector_of_other_classes_keeps_all_but_its_output_layers(tmp_path):
    stock = stock_model({"MODEL.ROI_HEADS.NUM_CLASSES": 9})
    torch.save(stock.state_dict(), tmp_path / "other.pth")
    model = loaded(tiny_config({"MODEL.ROI_BOX_HEAD.SHARING.ALPHA": 0.5}), tmp_path / "other.pth")
    assert model.roi_heads.box_head.fc1.weight.equal(stock.roi_heads.box_head.fc1.weight)
    with pytest.raises(UserError, match=r"another shape.*cls_score"):
        loaded(tiny_config(), tmp_path / "other.pth", exactly=True)


def test_sharing_that_would_change_the_outputs_is_refused_for_evaluation(tmp_path):
    torch.save(stock_model().state_dict(), tmp_path / "model.pth")
    with pytest.raises(UserError, match="shares differently"):
        loaded(tiny_config({"MODEL.ROI_BOX_HEAD.SHARING.MERGE": "r"}), tmp_path / "model.pth", True)


@pytest.mark.parametrize("network", ["resnet34", "mobilenet_v3_small"])
def test_another_backbone_is_refused(network, tmp_path):
    torch.save(torchvision.models.get_model(network).state_dict(), tmp_path / "other.pth")
    with pytest.raises(UserError, match=r"other\.pth does not fit"):
        loaded(load_config("parts/r18_small"), tmp_path / "other.pth")


def test_a_normalisation_that_contradicts_the_weights_is_refused(tmp_path):
    torch.save({"layer1.0.conv1.weight": torch.zeros(1)}, tmp_path / "resnet.pth")
    with pytest.raises(UserError, match="PIXEL_STD"):
        loaded(tiny_config(), tmp_path / "resnet.pth")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("suffix", ["pth", "pkl"])
def test_loading_runs_no_code(suffix, tmp_path):
    content, path = {"model": Trap(tmp_path / "ran")}, tmp_path / f"trap.{suffix}"
    torch.save(content, path) if suffix == "pth" else path.write_bytes(pickle.dumps(content))
    with pytest.raises(UserError, match="could run code"):
        read_weights(str(path))
    assert not (tmp_path / "ran").exists()


def test_an_array_of_objects_is_refused(tmp_path):
    (tmp_path / "objects.pkl").write_bytes(pickle.dumps({"model": {"a": np.array([None])}}))
    with pytest.raises(UserError, match="could run code"):
        read_weights(str(tmp_path / "objects.pkl"))


def test_weights_by_address_come_with_no_noise(tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    torch.save({"model": {"a": torch.ones(1)}}, tmp_path / "model.pth")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        Thread(target=server.handle_request, daemon=True).start()
        assert read_weights(f"http://127.0.0.1:{server.server_port}/model.pth").state == {"a": 1}
    assert "Traceback" not in capfd.readouterr().err + caplog.text


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"longtail_format": 99}, tmp_path / "new.pth")
    with pytest.raises(UserError, match="newer longtail"):
        read_weights(str(tmp_path / "new.pth"))
