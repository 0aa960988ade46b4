"""Each config part changes what it claims to.

A claim must be true of a config with the part, and false of the same config with only the part's
own bases. A part that does nothing therefore fails.
"""

from collections import Counter
from functools import cached_property

import numpy as np
import pytest
import timm
import torch
from helpers import (
    CLASSES,
    bases_of,
    batch_of,
    changed_between,
    read_json,
    run_smoke,
    smoke_arguments,
    weights_of,
)

from longtail.config import load_config, stages_of
from longtail.config.loading import recipes
from longtail.data.object_centric import find_object_centric
from longtail.engine.optimizer import Optimizer, Schedule
from longtail.engine.run_data import RunData
from longtail.modeling import CLASSIFICATION_LOSS_REGISTRY, LongTailRCNN

PARTS = [name.removeprefix("parts/") for name in recipes() if name.startswith("parts/")]
SMALL = """
_BASE_: smoke
STAGES: {}
MODEL.ROI_BOX_HEAD.SHARING.ALPHA: 0
DATALOADER.REPEAT_THRESHOLD: 0.3
SOLVER.CLIP_GRADIENTS.ENABLED: False
"""
FULL_SIZE = "_BASE_: parts/r50_fpn"
BOX_PREDICTOR = "roi_heads.box_predictor."
CLASSIFIER = {f"{BOX_PREDICTOR}cls_score.{name}" for name in ("weight", "bias")}


class Setup:
    """What one stage of some parts on top of a base builds. It starts as the last stage."""

    def __init__(self, base, parts, shapes, folder):
        folder.mkdir(exist_ok=True)
        (folder / "base.yaml").write_text(base)
        self.shapes, self.folder, self.file = shapes, folder, folder / "config.yaml"
        self.file.write_text(f"_BASE_: [{', '.join(['base.yaml', *parts])}]")
        cfg = load_config(str(self.file), smoke_arguments(shapes, folder / "run")[2:])
        self.stages = stages_of(cfg)
        self.names = [stage.name for stage in self.stages]

    def cfg(self, stage=-1):
        return self.stages[stage].cfg

    def model(self, stage=-1):
        torch.manual_seed(0)
        return LongTailRCNN(self.cfg(stage), CLASSES)

    @cached_property
    def skeleton(self):
        """The model without its values, which is quick to build at any size."""
        with torch.device("meta"):
            return self.model()

    def batches(self, stage=-1):
        return RunData(self.stages).batches(self.cfg(stage), 0, 32)

    def losses(self, model=None):
        batch = batch_of((64, 64, 3), (64, 64, 3))
        return (model or self.model())(batch._replace(is_pseudo=torch.tensor([False, True])))

    def trained(self, stage=-1):
        return {name for name, p in self.model(stage).named_parameters() if p.requires_grad}

    def has_loss(self, name, stage=-1):
        loss = self.model(stage).roi_heads.last_predictor.classification
        return type(loss) is CLASSIFICATION_LOSS_REGISTRY.get(name)

    def draws(self, stage=-1):
        """How often each scene is drawn in 50 epochs, and the scenes."""
        stream, rng = self.batches(stage).streams[0], np.random.default_rng(0)
        return np.bincount(
            np.concatenate([stream.epochs(n, rng) for n in range(50)])
        ), stream.source

    def mosaic_share(self, stage=-1):
        return np.mean([part.is_pseudo.float().mean() for part in self.batches(stage)(0).parts])

    def run(self, settings=None):
        """Trains and evaluates, with every stage cut to two steps."""
        short = {"MODEL.WEIGHTS": "", "SOLVER.MAX_ITER": 2, "SOLVER.BASE_LR": 1e-4}
        short |= {
            f"STAGES.{name}.SOLVER.MAX_ITER": 2 for name in load_config(str(self.file)).STAGES
        }
        short |= {"PSEUDO_LABELS.THRESHOLD": 0} | (settings or {})
        return run_smoke(self.shapes, self.folder / "run", short, "--config-file", str(self.file))


def has_schedule(setup, length, *decays):
    schedule = Schedule.from_config(setup.cfg().SOLVER)
    rates = [schedule(step) for decay in decays for step in (decay - 1, decay)]
    return schedule.length == length and np.allclose(rates, [1, 0.1, 0.1, 0.01])


def is_1x(setup):
    learns_norms = "backbone.bottom_up.res3.0.conv1.norm.weight" in setup.trained()
    return has_schedule(setup, 75_000, 50_000, 68_750) and learns_norms


def is_shared(setup, layer):
    """Whether one class's gradient step moves another class's output."""
    layer = setup.model().get_submodule(layer)
    x = torch.randn(1, 1, layer.weight.shape[1])
    first, second = (
        torch.autograd.grad(layer(x, torch.tensor([label])).sum(), list(layer.parameters()))
        for label in (0, 1)
    )
    return sum((a * b).sum() for a, b in zip(first, second, strict=True)) > 0


def shares_boxes(setup):
    return is_shared(setup, f"{BOX_PREDICTOR}bbox_pred")


def shares_masks(setup):
    return is_shared(setup, "roi_heads.mask_head.predictor")


def is_cosine(setup):
    heads = setup.model().roi_heads
    classifier, masks = heads.box_predictor.cls_score, heads.mask_head.predictor
    x, y = torch.randn(3, classifier.in_features), torch.randn(3, masks.weight.shape[1])
    pairs = [
        (classifier(x), classifier(9 * x)),
        (masks.for_every_class(y), masks.for_every_class(9 * y)),
    ]
    return all(torch.allclose(a, b, atol=1e-3) for a, b in pairs)


def is_uniform(setup, stage=-1):
    return set(setup.draws(stage)[0]) == {50}


def is_ecm(setup):
    cfg, model = setup.cfg(), setup.model()
    optimizer = Optimizer(cfg.SOLVER, model, torch.float32)
    (1000 * sum(setup.losses(model).values())).backward()
    optimizer.step(0)
    norm = torch.cat([p.grad.flatten() for p in optimizer.parameters]).norm()
    warms_up_long = optimizer.schedule(9_000) < optimizer.schedule(10_000) == 1
    return setup.has_loss("ECM") and warms_up_long and norm == pytest.approx(5, 0.01)


def is_best(setup):
    batches = setup.batches()
    (batch,), (scenes, *_) = batches(0).parts, batches.streams
    plan, _ = scenes.locate(0)
    own = np.bincount(scenes.source.objects()[0])[plan.entries[:10]].sum()
    pastes = sum(len(scenes.sample(n, {}).boxes) for n in range(10)) > own
    has_mosaic = batch.localizes.tolist() == [True, False] and batch.counts[1] == 3 * 3 * 6
    has_model = shares_boxes(setup) and shares_masks(setup) and setup.has_loss("Seesaw")
    return pastes and has_mosaic and has_model


def is_jittered(setup):
    stream = setup.batches().streams[0]
    images = [stream.sample(n, {}).image for n in range(12)]
    is_padded = {(image[:, -1] == 128).all() for image in images}
    return {image.shape for image in images} == {(1024, 1024, 3)} and is_padded == {True, False}


def is_cascade(setup):
    stages = [name for name in setup.losses() if name.startswith("loss_box_reg")]
    return len(stages) == 3 and all(
        len(p.bbox_pred.bias) == 4 * len(CLASSES) for p in setup.model().roi_heads.box_predictor
    )


def favors_rare_classes(setup):
    """With logits that are all equal, at test time only."""
    predictor = setup.model().roi_heads.box_predictor
    scores = predictor.scores(torch.zeros(1, 1, predictor.cls_score.in_features)).flatten()
    return torch.allclose(scores / scores[0], (1900 / torch.tensor(CLASSES.image_counts)) ** 0.6)


def reports_all_metrics(setup):
    text = str(read_json(setup.run() / "results.json")).lower()
    return all(name in text for name in ("fixed", "pool", "boundary"))


def is_bags(setup):
    if setup.names != ["base", "groups"]:
        return False
    starts_plain = setup.has_loss("CrossEntropy", 0) and is_uniform(setup, 0)
    return starts_plain and setup.has_loss("BAGS") and setup.trained() == CLASSIFIER


def is_balms(setup):
    return (
        setup.has_loss("Sigmoid", 0) and setup.has_loss("BALMS") and setup.trained() == CLASSIFIER
    )


def is_crt(setup):
    def imbalance(stage):
        draws, scenes = setup.draws(stage)
        images, classes = scenes.objects()
        totals = np.bincount(classes, draws[images])
        return totals.max() / totals[totals > 0].min()

    return setup.trained() == CLASSIFIER and imbalance(-1) < imbalance(0) / 2


def is_tfa(setup):
    if setup.names != ["base", "rare", "balanced"]:
        return False
    base, rare, balanced = (Counter(setup.draws(n)[1].objects()[1]) for n in range(3))
    layers = {name.split(".")[-2] for name in setup.trained()}
    is_split = set(base).isdisjoint(rare) and set(balanced) == set(base | rare)
    return is_split and max(balanced.values()) == 10 and layers == {"cls_score", "bbox_pred"}


def fine_tunes(setup, *mosaic_shares):
    """After the base stage, for 90,000 steps on each of these shares of mosaics."""
    stages = range(1, len(setup.stages))
    found = [(setup.mosaic_share(n), setup.cfg(n).SOLVER.MAX_ITER) for n in stages]
    return setup.mosaic_share(0) == 0 and found == [(share, 90_000) for share in mosaic_shares]


def is_self_training(setup):
    """The halves are separate batches, whose losses can then be normalized."""
    halves = [part.is_pseudo.tolist() for part in setup.batches()(0).parts]
    if halves != [[False], [True]]:
        return False
    run = setup.run()
    has_averages = any("self_training" in name for name in weights_of(run))
    return has_averages and len(read_json(run / "mosaic" / "pseudo_labels.json")["annotations"]) > 0


def excludes_coco_crops(setup):
    """And reads its data from datasets/realtail."""
    for name in ("cococrop_1.jpg", "other.jpg"):
        (setup.folder / "images" / "a").mkdir(parents=True, exist_ok=True)
        (setup.folder / "images" / "a" / name).touch()
    data = load_config(str(setup.file)).DATASETS
    found = find_object_centric(
        [setup.folder / "images"], CLASSES.categories, data.OBJECT_CENTRIC_EXCLUDE
    )
    paths = [*data.TRAIN, *data.TEST, data.IMAGE_ROOT, *data.OBJECT_CENTRIC]
    return len(found) == 1 and all(path.startswith("datasets/realtail/") for path in paths)


def fits_weights(setup, architecture):
    """Whether the backbone has the layers of a timm model, and starts from that model's weights."""
    name = setup.cfg().MODEL.WEIGHTS.removeprefix("timm/")
    if name.partition(".")[0] != architecture or name not in timm.list_pretrained():
        return False
    with torch.device("meta"):
        reference = timm.create_model(name, num_classes=0)
    theirs, ours = (
        Counter(p.shape for key, p in model.named_parameters() if p.dim() > 1 and "weight" in key)
        for model in (reference, setup.skeleton.backbone)
    )
    return theirs <= ours


def is_swin(setup, size):
    uses_adamw = setup.cfg().SOLVER.OPTIMIZER == "AdamW"
    return fits_weights(setup, f"swin_{size}_patch4_window7_224") and uses_adamw


def is_frozen_dinov2(setup):
    blocks = [p for name, p in setup.skeleton.backbone.named_parameters() if "blocks." in name]
    is_frozen = blocks and not any(p.requires_grad for p in blocks)
    return fits_weights(setup, "vit_small_patch14_dinov2") and is_frozen


def has_pyramid(setup, strides, channels):
    shapes = setup.skeleton.backbone.output_shape().values()
    return [(shape.stride, shape.channels) for shape in shapes] == [(s, channels) for s in strides]


CLAIMS = {
    "1x": is_1x,
    "2x": lambda s: has_schedule(s, 150_000, 100_000, 137_500),
    "adversarial": lambda s: fine_tunes(s, 0.5) and s.losses().get("loss_domain", 0) > 0,
    "all_metrics": reports_all_metrics,
    "bags": is_bags,
    "balms": is_balms,
    "best": is_best,
    "bsce": lambda s: s.has_loss("BalancedSoftmax"),
    "cab": lambda s: shares_boxes(s) and not shares_masks(s),
    "cascade": is_cascade,
    "cosine": is_cosine,
    "crt": is_crt,
    "refine": lambda s: s.losses().get("loss_refine_box", 0) > 0,
    "ecm": is_ecm,
    "eql": lambda s: s.has_loss("EQL") and is_uniform(s),
    "eqlv2": lambda s: s.has_loss("EQLv2") and is_uniform(s),
    "faster": lambda s: "loss_mask" not in s.losses() and s.skeleton.roi_heads.mask_head is None,
    "federated": lambda s: s.has_loss("Federated"),
    "longer": lambda s: fine_tunes(s, 0) and s.cfg().TEST.EVAL_PERIOD > 0,
    "lsj": is_jittered,
    "mask_cab": lambda s: shares_masks(s) and not shares_boxes(s),
    "mosaicos": lambda s: fine_tunes(s, 1, 0),
    "norcal": favors_rare_classes,
    "r50_fpn": lambda s: has_pyramid(s, (4, 8, 16, 32, 64), 16),
    "realtail": excludes_coco_crops,
    "seesaw": lambda s: s.has_loss("Seesaw") and is_cosine(s),
    "self_training": is_self_training,
    "single_stage": lambda s: fine_tunes(s, 0.5),
    "tfa": is_tfa,
    "uniform": is_uniform,
}
FULL_SIZE_CLAIMS = {
    "dinov2_s": is_frozen_dinov2,
    "r101": lambda s: fits_weights(s, "resnet101"),
    "r18_small": lambda s: fits_weights(s, "resnet18") and has_pyramid(s, (8, 16, 32, 64), 64),
    "swin_b": lambda s: is_swin(s, "base"),
    "swin_t": lambda s: is_swin(s, "tiny"),
    "x101_32x4d": lambda s: fits_weights(s, "resnext101_32x4d"),
    "x101_32x8d": lambda s: fits_weights(s, "resnext101_32x8d"),
}


@pytest.mark.parametrize("part", PARTS)
def test_each_part_does_what_it_claims(part, shapes, tmp_path, no_report):
    claim = (CLAIMS | FULL_SIZE_CLAIMS).get(part)
    assert claim, f"Add what parts/{part} does to CLAIMS."
    base, name = FULL_SIZE if part in FULL_SIZE_CLAIMS else SMALL, f"parts/{part}"
    assert claim(Setup(base, [name], shapes, tmp_path / "with"))
    assert not claim(Setup(base, bases_of(name), shapes, tmp_path / "without"))


def small_run(part, shapes, folder):
    return Setup(SMALL, [part], shapes, folder).run()


@pytest.mark.parametrize("part", ["bags", "balms"])
def test_a_second_stage_changes_only_the_classifier(part, shapes, tmp_path, no_report):
    run = small_run(f"parts/{part}", shapes, tmp_path)
    assert changed_between(run / "base", run) == CLASSIFIER


@pytest.mark.parametrize("part", ["adversarial", "cascade", "dinov2_s", "lsj", "swin_t"])
def test_a_part_with_its_own_layers_or_inputs_runs_to_the_end(part, shapes, tmp_path, no_report):
    smaller = {"INPUT.SCALE_JITTER.SIZE": 64}
    run = Setup(SMALL, [f"parts/{part}"], shapes, tmp_path).run(smaller)
    (scores,) = read_json(run / "results.json").values()
    assert {"bbox", "segm"} <= set(scores)
    assert all(value.isfinite().all() for value in weights_of(run).values())


def test_crt_retrains_a_new_classifier_and_nothing_else(shapes, tmp_path, no_report):
    run = small_run("parts/crt", shapes, tmp_path)
    prefix = "roi_heads.box_predictor.cls_score."
    assert changed_between(run / "base", run) == {prefix + "weight", prefix + "bias"}
    before, after = (weights_of(path)[prefix + "weight"].flatten() for path in (run / "base", run))
    assert torch.cosine_similarity(before, after, 0).abs() < 0.3


def test_tfas_rare_stage_leaves_the_other_classes_alone(shapes, tmp_path, no_report):
    run = small_run("parts/tfa", shapes, tmp_path)
    before, after = (
        weights_of(run / name)["roi_heads.box_predictor.cls_score.weight"]
        for name in ("base", "rare")
    )
    is_rare = [
        count <= 10 for count in torch.load(run / "model_final.pth")["classes"]["image_counts"]
    ]
    assert (before != after).any(1).tolist()[:-1] == is_rare and not all(is_rare)
