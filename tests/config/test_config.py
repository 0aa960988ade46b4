import pytest
from detectron2.config import get_cfg as get_stock_cfg
from detectron2.solver import build_lr_scheduler
from helpers import overrides
from torch import nn, optim

from longtail.config import as_dict, flatten, from_dict, load_config, stages_of, validate
from longtail.engine.optimizer import Schedule, auto_length
from longtail.errors import UserError


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.BASE_LR", "2e-4", 0.0002),
        ("SOLVER.MAX_ITER", "9e4", 90000),
        ("SOLVER.MAX_ITER", "90_000", 90000),
        ("SOLVER.STEPS", "[1, 2]", (1, 2)),
        ("SOLVER.STEPS", "1,2", (1, 2)),
        ("SOLVER.STEPS", "5", (5,)),
        ("SOLVER.STEPS", "()", ()),
        ("SOLVER.WEIGHT_DECAY_BIAS", "0", 0.0),
        ("MODEL.MASK_ON", "false", False),
        ("MODEL.ANCHOR_GENERATOR.SIZES", "[[8.5]]", [[8.5]]),
        ("MODEL.ROI_BOX_HEAD.SHARING.MERGE", "rc", ("rc",)),
        ("DATASETS.TRAIN", "('a.json',)", ("a.json",)),
        ("DATASETS.TRAIN", "('a.json')", ("a.json",)),
        ("DATASETS.TRAIN", "[my data/a.json, b]", ("my data/a.json", "b")),
        ("OUTPUT_DIR", "2027", "2027"),
    ],
)
def test_values_as_people_type_them(key, typed, expected, tmp_path):
    (tmp_path / "c.yaml").write_text(f"{key}: {typed}\n")
    for cfg in (load_config("smoke", [key, typed]), load_config(str(tmp_path / "c.yaml"))):
        value = flatten(cfg)[key]
        assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_saved_on_windows(encoding, tmp_path):
    (tmp_path / "c.yaml").write_text("_BASE_: smoke\nOUTPUT_DIR: été\n", encoding, newline="\r\n")
    assert load_config(str(tmp_path / "c.yaml")) == load_config("smoke", ["OUTPUT_DIR", "été"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SOLVER: {BASE_RL: 1}", "no key SOLVER.BASE_RL. Did you mean SOLVER.BASE_LR"),
        ("MAX_ITER: 1", "Did you mean SOLVER.MAX_ITER"),
        ("STAGES: {a: {SOLVR: {MAX_ITER: 1}}}", "Stage a: .*Did you mean SOLVER.MAX_ITER"),
        ("SOLVER.MAX_ITER: 1.5", "SOLVER.MAX_ITER must be a whole number"),
        ("SOLVER: 3", "set of keys"),
        ("SOLVER: {MAX_ITER: 1}\nSOLVER: {BASE_LR: 1}", "SOLVER is given twice"),
        ("STAGES: {../a: {}}", "cannot name"),
        ("STAGES: [a]", "STAGES must map"),
        ("_BASE_: c.yaml", "its own _BASE_"),
        ("_BASE_: lvis_v1/r50_cabb", "Did you mean lvis_v1/r50_cab"),
        ("SEED: !!python/object/apply:eval ['1']", "Python code on line 1"),
        ("a: [", "not valid yaml"),
    ],
)
def test_a_bad_file_is_named_with_its_key(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=f"(?s)c.yaml.*{message}"):
        load_config(str(tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("INPUT.MOSAIC.BOXES", "six"),
        ("INPUT.MOSAIC.GRID", 2),
        ("INPUT.MOSAIC.TEACH", "boxes"),
        ("INPUT.PASTE", -1),
        ("MODEL.KEYPOINT_ON", True),
        ("MODEL.LOSSES", "boxes"),
        ("MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE", "diou"),
        ("MODEL.ROI_BOX_HEAD.NORM", "BN"),
        ("MODEL.ROI_BOX_HEAD.SHARING.ALPHA", 1.5),
        ("MODEL.ROI_BOX_HEAD.SHARING.GROUP_BY", "count"),
        ("MODEL.ROI_BOX_HEAD.SHARING.MERGE", "[rc, c]"),
        ("MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE", True),
        ("MODEL.ROI_HEADS.IN_FEATURES", "[p3, p5]"),
        ("MODEL.ROI_HEADS.NAME", "Res5ROIHeads"),
        ("SOLVER.MAX_ITER", "auto"),
        ("STAGES.base.SOLVER.MAX_ITER", "auto"),
        ("STAGES.mosaic.MODEL.RESNETS.DEPTH", 101),
        ("TEST.AUG.ENABLED", True),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(key, value):
    with pytest.raises(UserError, match=key):
        validate(load_config("smoke", [key, value]))


@pytest.mark.parametrize("text", ["", "_BASE_:"])
def test_a_config_with_no_model_is_pointed_to_a_recipe(text, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match="_BASE_: own_data"):
        validate(load_config(str(tmp_path / "c.yaml")))


def test_a_fault_in_the_last_stage_is_found_at_once():
    with pytest.raises(UserError, match=r"Stage scenes: SOLVER\.MAX_ITER"):
        validate(load_config("smoke", ["STAGES.scenes.SOLVER.MAX_ITER", 0]))


def test_stages_override_the_run_and_not_each_other():
    settings = {
        "SOLVER.MAX_ITER": 7,
        "STAGES.mosaic.SOLVER.MAX_ITER": 3,
        "STAGES.extra": "{SOLVER.BASE_LR: 1}",
        "STAGES.base": "False",
    }
    cfg = load_config("smoke", overrides(settings))
    found = [(name, own.SOLVER.MAX_ITER, own.INPUT.MOSAIC.SHARE) for name, own in stages_of(cfg)]
    assert found == [("mosaic", 3, 1), ("scenes", 7, 0), ("extra", 7, 0)]
    assert stages_of(from_dict(as_dict(cfg))) == stages_of(cfg)
    with pytest.raises(UserError, match="mosiac"):
        load_config("smoke", ["STAGES.mosiac.SOLVER.MAX_ITER", 3])


@pytest.mark.parametrize(
    ("images", "batch", "mosaics"), [((), 16, 0), ("a", 16, 2), ("a", 12, 2), ("a", 2, 1)]
)
def test_own_data_rcnn_has_mosaics_if_it_has_pictures(images, batch, mosaics):
    settings = {"DATASETS.OBJECT_CENTRIC": images, "SOLVER.IMS_PER_BATCH": batch}
    validate(cfg := load_config("own_data_rcnn", overrides(settings)))
    assert round(stages_of(cfg)[0].cfg.INPUT.MOSAIC.SHARE * batch) == mosaics


def test_the_automatic_length_grows_with_the_data():
    assert [auto_length(images, 16) for images in (10, 1400, 100_000)] == [1000, 5900, 180_000]
    assert auto_length(100_000, 64) == 45_000


def test_a_stock_config_loads_with_its_meaning(tmp_path):
    stock = get_stock_cfg()
    stock.merge_from_list(["SOLVER.STEPS", "(5, 6)", "MODEL.RESNETS.DEPTH", 101])
    (tmp_path / "stock.yaml").write_text(stock.dump())
    ours = flatten(as_dict(load_config(str(tmp_path / "stock.yaml"))))
    assert all(ours[key] == value for key, value in flatten(as_dict(stock)).items())


@pytest.mark.parametrize("name", ["WarmupMultiStepLR", "WarmupCosineLR"])
@pytest.mark.parametrize("method", ["linear", "constant"])
def test_the_schedule_is_detectron2s(name, method):
    solver = {
        "MAX_ITER": 64,
        "STEPS": [32, 48],
        "WARMUP_ITERS": 8,
        "WARMUP_METHOD": method,
        "LR_SCHEDULER_NAME": name,
    }
    cfg, optimizer = (
        load_config("smoke", ["SOLVER", solver]),
        optim.SGD(nn.Linear(1, 1).parameters(), 1),
    )
    theirs, ours = build_lr_scheduler(cfg, optimizer), Schedule.from_config(cfg.SOLVER)
    for step in range(63):
        assert ours(step) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        theirs.step()


def test_a_short_stage_keeps_the_warm_ups_slope_and_may_end_at_a_decay():
    short, long = (
        Schedule.from_config(
            load_config(
                "smoke", ["SOLVER", {"MAX_ITER": n, "WARMUP_ITERS": 100, "STEPS": [200]}]
            ).SOLVER
        )
        for n in (10, 200)
    )
    assert short(9) == long(9) < 0.1 and long(199) == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("lazy.py", "from detectron2.config import LazyCall as L\nmodel = L(dict)()", "is Python"),
        ("lazy.yaml", "model: {_target_: detectron2.modeling.GeneralizedRCNN}", "a LazyConfig"),
        ("tag.yaml", "SEED: 1\nVERSION: !!python/name:os.sep", "Python code on line 2"),
    ],
)
def test_another_kind_of_config_is_told_what_is_needed(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"{name}.*{message}.*yaml|{name}.*{message}.*_BASE_"):
        load_config(str(tmp_path / name))


def test_a_tuple_that_python_dumped_is_a_list(tmp_path):
    (tmp_path / "c.yaml").write_text("SOLVER: {STEPS: !!python/tuple [1, 2]}")
    assert load_config(str(tmp_path / "c.yaml")).SOLVER.STEPS == (1, 2)
