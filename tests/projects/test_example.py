"""The outside file of docs/extending.md, in processes of its own as a user would run it."""

import ast
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, assert_same_weights, read_json, smoke_arguments, weights_of

EXAMPLE = ROOT / "projects" / "example"
GAMMA = "MODEL.ROI_BOX_HEAD.CLS_LOSS.FOCAL.GAMMA"

# One process runs every command, which saves importing torch for each.
DRIVER = """
import json, sys, my_method
for arguments in json.loads(sys.argv[1]):
    my_method.main(arguments)
"""


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(EXAMPLE)])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.fixture(scope="module")
def folder(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    config = folder / "config.yaml"
    config.write_text(
        f"_BASE_: [smoke, {EXAMPLE / 'my_method.yaml'}]\n"
        f"STAGES: {{mosaic: False, scenes: {{{GAMMA}: 0.5, SOLVER.MAX_ITER: 2}}}}\n"
    )

    def train(name, settings, *flags):
        settings = {"INPUT.NOISE_STD": 4} | settings
        flags = ("--config-file", str(config), *flags)
        return ["train", *smoke_arguments(shapes, folder / name, settings, *flags)]

    image = shapes / "images" / "val_00001.jpg"
    commands = [
        train("whole", {}),
        train("resumed", {"SOLVER.MAX_ITER": 3, "STAGES.scenes": False}),
        train("resumed", {}, "--resume"),
        train("whole", {"MODEL.WEIGHTS": folder / "whole"}, "--eval-only"),
        ["predict", folder / "whole", image, "--output", folder / "predicted", "--threshold", 0],
    ]
    done = python("-c", DRIVER, json.dumps([list(map(str, command)) for command in commands]))
    assert done.returncode == 0, done.stderr
    return folder


def test_it_trains_with_its_components_and_keys(folder):
    assert "roi_heads.box_head.fc.weight" in weights_of(folder / "whole")
    config = torch.load(folder / "whole" / "model_final.pth")["config"]
    for node, gamma in ((config, 1.5), (config["STAGES"]["scenes"], 0.5)):
        assert node["MODEL"]["ROI_BOX_HEAD"]["CLS_LOSS"]["FOCAL"]["GAMMA"] == gamma
    assert config["INPUT"]["NOISE_STD"] == 4


def test_it_resumes_evaluates_and_predicts(folder):
    assert_same_weights(folder / "resumed", folder / "whole")
    results = read_json(folder / "whole" / "results.json")
    assert read_json(folder / "whole" / "eval" / "results.json") == results
    assert read_json(folder / "predicted" / "predictions.json")["annotations"]


def test_its_checkpoint_says_what_is_missing_without_it(folder, shapes):
    done = python("-m", "longtail", "predict", folder / "whole", shapes, "--output", folder / "no")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert GAMMA in done.stderr and "Import that plug-in" in done.stderr


def test_the_docs_quote_it_exactly():
    source, text = (
        path.read_text() for path in (EXAMPLE / "my_method.py", ROOT / "docs/extending.md")
    )
    walkthrough = text.partition("## The example")[2].partition("\n## ")[0]
    blocks = re.findall(r"```python\n(.*?)```", walkthrough, re.DOTALL)
    assert len(blocks) >= 5 and all(block in source for block in blocks)


@pytest.mark.parametrize("path", sorted((ROOT / "projects").rglob("*.py")), ids=lambda p: p.name)
def test_no_project_uses_a_private_name(path):
    tree = ast.parse(path.read_text())
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    private = {name for name in used - own if re.match(r"_[a-zA-Z]", name)}
    assert private <= {"_replace"}  # a named tuple's, which is public
