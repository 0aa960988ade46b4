import os
import shutil
from pathlib import Path

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import pytest
from helpers import read_json, run_decoupled, run_smoke, write_json
from hypothesis import settings

from longtail.cli import main
from longtail.data.synthetic import write_dataset

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps a file's tests in one process, and all that share a slow fixture."""
    slow = ("decoupled_run", "learned_run")
    groups = {item.path: name for name in slow for item in items if name in item.fixturenames}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups.get(item.path, item.path.stem)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small generated dataset's folder."""
    folder = tmp_path_factory.mktemp("shapes")
    write_dataset(folder, train=40, val=8, per_class=3)
    return folder


@pytest.fixture(scope="session")
def lvis100():
    if not (SHARED_DATA / "lvis100").is_dir():
        pytest.skip("the LVIS sample is not here")
    return SHARED_DATA / "lvis100"


@pytest.fixture
def no_report(monkeypatch):
    """Saves the second that each run would spend drawing."""
    monkeypatch.setattr("longtail.training.write_report", lambda *_: None)


@pytest.fixture(scope="session")
def smoke_run(shapes, tmp_path_factory):
    """A finished three-stage run, which tests must not change."""
    return run_smoke(shapes, tmp_path_factory.mktemp("smoke") / "run")


@pytest.fixture(scope="session")
def learned_run(tmp_path_factory):
    """A short run of the demo's model, which finds most objects. Its data is in ../data."""
    folder = tmp_path_factory.mktemp("learned")
    dataset = write_dataset(folder / "data", train=200, val=24, per_class=8)
    solver = "{MAX_ITER: 260, STEPS: [230], IMS_PER_BATCH: 4, BASE_LR: 0.015}"
    settings = ["STAGES", "{}", "SOLVER", solver, "OUTPUT_DIR", str(folder / "run")]
    main(["train", "demo", *dataset, *settings, "DATALOADER.REPEAT_THRESHOLD", "0.3"])
    return folder / "run"


@pytest.fixture(scope="session")
def decoupled_run(tmp_path_factory):
    """A short run of a tiny own_data. Its data is in ../data. It does not know the blue star."""
    data = tmp_path_factory.mktemp("decoupled") / "data"
    write_dataset(data, train=60, val=24, per_class=6)
    file = read_json(data / "train.json")
    star = file["categories"].pop()["id"]
    file["annotations"] = [own for own in file["annotations"] if own["category_id"] != star]
    write_json(data / "train.json", file)
    return run_decoupled(data, data.parent / "run", {"SOLVER.MAX_ITER": 150})


@pytest.fixture
def fails(shapes, capsys):
    """Runs the smoke recipe, expects one error and no traceback, and returns the message."""

    def run(output, settings=None, *flags):
        with pytest.raises(SystemExit, match=r"^1$"):
            run_smoke(shapes, output, settings, *flags)
        return capsys.readouterr().err.partition("Error: ")[2]

    return run


@pytest.fixture
def copied(smoke_run, tmp_path):
    return shutil.copytree(smoke_run, tmp_path / "run")
