"""The frozen ViT's tokens, and their cache."""

import os

import pytest
import timm
import torch
import torch.nn.functional as F

from longtail import ops
from longtail.feature_cache import FeatureCache, caching_features
from longtail.modeling.backbones.attention import fast_attention
from longtail.modeling.backbones.frozen_vit import FrozenViT

SIZES = torch.tensor([[48, 80], [200, 33]])


@pytest.fixture
def pixels():
    return torch.randn(2, 3, 208, 80) * ops.cells_inside(SIZES, 208, 80)[:, None]


@pytest.fixture
def computed(monkeypatch, tmp_path):
    """Grows by one for each image that is computed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls, compute = [], FrozenViT._tokens
    monkeypatch.setattr(FrozenViT, "_tokens", lambda *given: calls.append(1) or compute(*given))
    return calls


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"attn_mask": torch.arange(9)[None] < 4}, {"scale": 1.0}]
)
def test_attention_in_bf16_is_torchs(options):
    inputs = torch.randn(3, 2, 4, 9, 16).bfloat16()
    expected = F.scaled_dot_product_attention(*inputs.float(), **options)
    with torch.autocast("cpu"), fast_attention(inputs), torch.profiler.profile() as profile:
        found = F.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0)
    assert any("scaled_dot" in event.name for event in profile.events()) == bool(options)


def test_the_tokens_are_timms_whatever_the_padding_and_the_device(pixels):
    backbone, reference = (
        FrozenViT("test_vit"),
        timm.create_model("test_vit", dynamic_img_size=True),
    )
    reference.pos_embed.data.normal_()
    backbone.model.load_state_dict(reference.state_dict(), strict=False)
    tokens, grids = backbone(pixels, SIZES), (SIZES + 15) // 16
    inside = ops.cells_inside(grids, 13, 5)
    as_on_a_gpu = backbone._tokens(pixels, grids, inside) * inside[..., None, None]
    torch.testing.assert_close(as_on_a_gpu, tokens, atol=5e-3, rtol=0)
    for row, (h, w) in enumerate(grids.tolist()):
        own = pixels[row, None, :, : 16 * h, : 16 * w]
        maps = reference.forward_intermediates(
            own, backbone.layers, norm=True, intermediates_only=True
        )
        expected = torch.cat(maps).permute(2, 3, 0, 1)
        torch.testing.assert_close(tokens[row, :h, :w].float(), expected, atol=5e-3, rtol=0)


def test_an_image_is_computed_once_in_any_batch_and_any_run(pixels, computed):
    backbone = FrozenViT("test_vit")
    expected = backbone(pixels, SIZES)
    for _ in range(2):
        with caching_features():
            assert backbone(pixels, SIZES).equal(expected)
            assert backbone(F.pad(pixels[:1], (0, 16)), SIZES[:1])[:, :, :5].equal(expected[:1])
    assert len(computed) == 4


@pytest.mark.parametrize("change", ["pixel", "weights", "precision", "damage"])
def test_the_cache_is_never_stale(change, pixels, computed, tmp_path):
    backbone = FrozenViT("test_vit")
    with caching_features():
        backbone(pixels, SIZES)
        if change == "pixel":
            pixels[:, 0, 0, 0] += 1
        elif change == "weights":
            backbone.load_state_dict(FrozenViT("test_vit").state_dict())
        elif change == "damage":
            for file in tmp_path.rglob("*.npz"):
                content = file.read_bytes()
                file.write_bytes(content[:500] + bytes(100) + content[600:])
        with torch.autocast("cpu", enabled=change == "precision"):
            backbone(pixels, SIZES)
    assert len(computed) == 4


def test_a_full_cache_drops_what_earlier_runs_used_and_then_stops_growing(tmp_path):
    def fill(keys):
        cache = FeatureCache(tmp_path, max_bytes=35_000)
        for key in keys:
            assert cache.get(key, lambda: torch.ones(2500)).sum() == 2500
        return sorted(file.stem for file in tmp_path.iterdir())

    assert fill("abcde") == list("abc")
    for age, key in enumerate("cba"):
        os.utime(tmp_path / f"{key}.npz", (age, age))
    assert fill("f") == list("abf")


@pytest.mark.parametrize(("room", "computed"), [(10**9, 96), (500_000, 48 + 500)])
def test_the_time_to_come_counts_once_what_will_be_kept(room, computed, tmp_path):
    cache = FeatureCache(tmp_path, max_bytes=room)
    assert cache.seconds_to_come(images=100, draws=1000) == 0
    for key in "abcdab":
        cache.get(key, lambda: torch.ones(2500))
    each = cache.seconds_computing / 4
    assert cache.seconds_to_come(images=100, draws=1000) == pytest.approx(computed * each)


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert FeatureCache(tmp_path / "file/cache").get("a", lambda: torch.ones(3)).sum() == 3
