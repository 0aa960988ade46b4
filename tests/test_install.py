import os
import subprocess
import sys
import zipfile

from hatchling.build import build_wheel
from helpers import ROOT, smoke_arguments


def test_the_wheel_runs_a_recipe_by_name_outside_the_checkout(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))).extractall(tmp_path / "site")
    monkeypatch.chdir(tmp_path)
    code = (
        "import sys, longtail.cli as cli; assert '/site/longtail/' in cli.__file__; cli.main();"
        # These need packages that detectron2 does not declare.
        "assert not {'detectron2.model_zoo', 'detectron2.export', 'lvis'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", code, "train", *smoke_arguments(shapes, "run")]
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path})
    assert (tmp_path / "run" / "report.html").exists()
    assert (tmp_path / "site" / "longtail" / "data" / "wordnet_senses.txt").exists()
