"""`longtail doctor`, on a sound installation and on broken ones."""

import pytest

from longtail import doctor
from longtail.acceleration.layers import Layers
from longtail.cli import main
from longtail.doctor import checks


def test_it_passes_here(capsys):
    main(["doctor"])
    printed = capsys.readouterr().out
    assert printed.count("Passed in") == 3 and "torch 2." in printed and "CPU: " in printed


def test_a_broken_package_is_named_with_a_remedy(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["doctor"])
    printed = capsys.readouterr().out
    assert "undefined symbol" in printed and doctor.CHECKS[0].remedy in printed


def test_a_layer_that_is_dropped_fails_the_check(tmp_path, monkeypatch):
    broken = Layers(capture=lambda function: 1 / 0)
    monkeypatch.setattr("longtail.engine.step.choose_layers", lambda *_: broken)
    monkeypatch.setattr(checks, "STEPS", 1)
    with pytest.raises(SystemExit, match="CUDA graphs: ZeroDivisionError"):
        checks.training(tmp_path)
