"""The shape of the package."""

import ast
import re

import pytest
from helpers import ROOT

from longtail.modeling import DetectionModel

PACKAGE = ROOT / "longtail"
# Each may import only from those before it.
ORDER = [
    *("errors", "names", "files", "garbage", "outputs", "console", "registry", "drawing"),
    *("torch_private", "distributed", "feature_cache"),
    *("config", "ops", "structures", "data", "modeling", "evaluation", "acceleration"),
    *("checkpoint", "inference", "mosaicos", "check", "engine", "report", "export", "training"),
    *("doctor", "cli", "demo", "__main__", "__init__"),
]
MODULES = sorted(PACKAGE.rglob("*.py"))


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    backward = [
        (str(path.relative_to(PACKAGE)), name)
        for path in MODULES
        for name in imported_by(path)
        if name.startswith("longtail.")
        and ORDER.index(name.split(".")[1])
        > ORDER.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]
    assert backward == []


def test_the_engine_names_no_model_class_and_reaches_into_none():
    allowed = {"DetectionModel", "Losses", "build_model"}
    models = "|".join(kind.__name__ for kind in DetectionModel.__subclasses__())
    for path in (PACKAGE / "engine").glob("*.py"):
        names = {name.rpartition(".")[2] for name in imported_by(path) if ".modeling" in name}
        assert names <= allowed, path
        inside = rf"{models}|RCNN|RetinaNet|roi_heads|proposal_generator|\.backbone"
        assert not re.search(inside, path.read_text()), path


@pytest.mark.parametrize(
    ("pattern", "folders", "home"),
    [
        (r"torch\.(\w+\.)*_[A-Za-z]", ["."], "torch_private.py"),
        (r"is_mosaic|rough", ["modeling", "structures", "acceleration", "ops"], None),
    ],
    ids=["torch's private names", "mosaic flags"],
)
def test_what_has_one_home_is_nowhere_else(pattern, folders, home):
    paths = [path for folder in folders for path in (PACKAGE / folder).rglob("*.py")]
    found = {path.name for path in paths if re.search(rf"\b({pattern})", path.read_text())}
    assert found <= {home}


def test_tests_share_code_only_through_their_helpers():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not [name for name in imported_by(path) if name.startswith("test_")], path
