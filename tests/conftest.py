import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from longtail.data.synthetic import write_dataset

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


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
