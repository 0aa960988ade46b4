"""Reading weights from files and from timm, without running any code that a file holds."""

import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr
from torch import Tensor

from longtail.config import from_dict, stages_of
from longtail.errors import UserError
from longtail.structures.classes import Classes

FORMAT_VERSION = 1
FINAL = "model_final.pth"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class NewerFormat(UserError):
    """The file is intact, and not for this version."""


@dataclass(frozen=True)
class Weights:
    source: str
    state: dict[str, Tensor]
    settings: dict[str, Any] = field(default_factory=dict)
    """The values that config keys must have for these weights to mean what they did."""
    classes: Classes | None = None
    config: dict[str, Any] | None = None
    """That of the run that made them, if this project did, and the stage they are from."""
    stage: str = ""
    loose_names: bool = False
    """Whether names match by their ends, as in the files of detectron2's model zoo."""
    caffe2: bool = False
    step: int = 0
    thresholds: dict[str, float] | None = None
    """Score thresholds by class name, if they were chosen for these weights."""

    @property
    def cfg(self) -> CfgNode:
        """The config of the stage that a longtail checkpoint is from."""
        assert self.config
        return dict(stages_of(from_dict(self.config)))[self.stage]

    def unknown(self, classes: Classes) -> list[str]:
        """The names among `classes` that the weights do not have."""
        known = set(self.classes.names if self.classes else ())
        return [name for name in classes.names if name not in known]

    def has_masks_for(self, classes: Classes) -> bool:
        """A refiner's masks do not count: they come from layers that boxes go on training."""
        knows_a_class = len(self.unknown(classes)) < len(classes)
        own = (key for key in self.state if not key.startswith("refiner."))
        return knows_a_class and any(".mask_head." in key for key in own)


def read_weights(name: str) -> Weights:
    """`name` is a file, a run's folder, an address that detectron2 can fetch, or a timm model."""
    path = Path(name).expanduser()
    if "://" in name:
        path = _fetch(name)
    elif path.is_dir():
        if not (path / FINAL).is_file():
            raise UserError(
                f"The folder {name} has no {FINAL}. Name a finished run or a checkpoint file."
            )
        path /= FINAL
        name = str(path)
    elif not path.exists() and _is_timm_name(name):
        return _from_timm(name)
    content = read_file(path)
    if "longtail_format" in content:
        return from_checkpoint(name, content)

    state = next((content[k] for k in ("model", "blobs", "state_dict") if k in content), content)
    if not isinstance(state, Mapping):
        raise UserError(f"{name} holds no weights.")
    state = {
        key.removeprefix("module."): torch.as_tensor(value)
        for key, value in state.items()
        if isinstance(value, Tensor | np.ndarray) and not key.endswith("_momentum")
    }
    caffe2 = "conv1_w" in state
    is_torchvision = "layer1.0.conv1.weight" in state or content.get("__author__") == "torchvision"
    return Weights(
        name,
        state,
        _rgb_settings(IMAGENET_MEAN, IMAGENET_STD) if is_torchvision else {},
        loose_names=caffe2 or bool(content.get("matching_heuristics")),
        caffe2=caffe2,
    )


def from_checkpoint(source: str, checkpoint: Mapping[str, Any]) -> Weights:
    config = checkpoint["config"]
    settings = {
        "INPUT.FORMAT": config["INPUT"]["FORMAT"],
        "MODEL.PIXEL_MEAN": config["MODEL"]["PIXEL_MEAN"],
        "MODEL.PIXEL_STD": config["MODEL"]["PIXEL_STD"],
        "MODEL.RESNETS.STRIDE_IN_1X1": config["MODEL"]["RESNETS"]["STRIDE_IN_1X1"],
    }
    return Weights(
        source,
        checkpoint["model"],
        settings,
        msgspec.convert(checkpoint["classes"], Classes),
        config,
        checkpoint["stage"],
        step=checkpoint["step"],
        thresholds=checkpoint.get("thresholds"),
    )


def read_file(path: Path) -> dict[str, Any]:
    """The content of a .pth, .pkl or .safetensors file."""
    if not path.is_file():
        raise UserError(f"The weights file {path} does not exist.")
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        if path.suffix == ".pkl":
            with path.open("rb") as file:
                content = dict(_ArraysOnly(file, encoding="latin1").load())
        else:
            if zipfile.is_zipfile(path) and zipfile.ZipFile(path).testzip():
                raise ValueError("a checksum is wrong")  # which torch does not look at
            content = dict(torch.load(path, "cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        reason = "it is damaged, or holds objects that could run code"
        raise UserError(f"Cannot load {path}: {reason}.") from error
    except Exception as error:  # each format fails in ways of its own
        raise UserError(f"Cannot load {path}: it is damaged ({str(error)[:80]}).") from error
    if content.get("longtail_format", 0) > FORMAT_VERSION:
        raise NewerFormat(f"{path} was written by a newer longtail. Upgrade to open it.")
    return content


class _ArraysOnly(pickle.Unpickler):
    """Builds arrays of numbers and nothing else: an array of objects could hold forged ones."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "collections.OrderedDict": dict,
            "_codecs.encode": lambda text, _: text.encode("latin1"),
            "numpy.ndarray": None,
            "numpy.dtype": _numeric_dtype,
            "numpy._reconstruct": lambda *_: np.empty(0),
            "numpy._frombuffer": _from_buffer,
            "numpy.scalar": lambda *_: None,
        }
        if (key := f"{module.partition('.')[0]}.{name}") not in allowed:
            raise pickle.UnpicklingError(key)
        return allowed[key]


def _from_buffer(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _numeric_dtype(code: str, *_: object) -> np.dtype:
    if not re.fullmatch(r"[biuf]\d", code):
        raise pickle.UnpicklingError(code)
    return np.dtype(code, copy=True)


def _fetch(address: str) -> Path:
    for manager in (PathManager, g_pathmgr):
        manager.set_logging(False)  # iopath 0.1.9's telemetry prints a traceback
    try:
        return Path(PathManager.get_local_path(address))
    except (OSError, KeyError) as error:
        raise UserError(f"Cannot fetch MODEL.WEIGHTS {address}: {error}") from error


def _is_timm_name(name: str) -> bool:
    is_file_name = name.endswith((".pth", ".pt", ".pkl", ".safetensors", ".bin"))
    return not is_file_name and bool(re.fullmatch(r"timm/[\w.-]+|\w+\.[\w-]+", name))


def _from_timm(name: str) -> Weights:
    from huggingface_hub import hf_hub_download

    repository = "timm/" + name.removeprefix("timm/")
    try:
        files = [hf_hub_download(repository, file) for file in ("config.json", "model.safetensors")]
    except Exception as error:  # the hub's client has many kinds
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"Cannot download MODEL.WEIGHTS {repository}: {reason}") from error
    trained = json.loads(Path(files[0]).read_bytes())["pretrained_cfg"]
    return Weights(name, read_file(Path(files[1])), _rgb_settings(trained["mean"], trained["std"]))


def _rgb_settings(mean: tuple[float, ...], std: tuple[float, ...]) -> dict[str, Any]:
    return {
        "INPUT.FORMAT": "RGB",
        "MODEL.PIXEL_MEAN": [round(255 * value, 4) for value in mean],
        "MODEL.PIXEL_STD": [round(255 * value, 4) for value in std],
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
    }
