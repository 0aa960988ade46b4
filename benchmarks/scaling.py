"""Times whole commands on a small input and on one ten times larger, with their peak memory."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from measure import hardware, in_fresh_process
from workloads import Workloads

from longtail.checkpoint import run_folder
from longtail.config import as_dict, load_config
from longtail.console import table
from longtail.data.cache import load_store
from longtail.data.datasets import count_classes
from longtail.data.synthetic import write_dataset
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.results import read_results
from longtail.evaluation.scoring import Scorer

LORE = ("PSEUDO_LABELS.LORE.CLASSIFIER", "{NAME: resnet18, SIZE: 64, EPOCHS: 2, IMS_PER_BATCH: 32}")


class Commands:
    """Each method makes a command's input at a size, and returns its arguments."""

    def __init__(self, inputs: Workloads, checkpoint: Path) -> None:
        self.inputs, self.checkpoint, self.out = inputs, checkpoint, inputs.folder / "out"

    def scoring(self, count: int, *flags: str) -> list[Any]:
        return ["score", self.inputs.annotations(count), self.inputs.results(count), *flags]

    def checking(self, count: int) -> list[Any]:
        """The annotations alone: away from their images."""
        (self.inputs.folder / "alone").mkdir(exist_ok=True)
        return ["check", shutil.copy(self.inputs.annotations(count), self.inputs.folder / "alone")]

    def shapes(self, count: int) -> Path:
        folder = self.inputs.folder / f"shapes_{count}"
        if not folder.exists():
            write_dataset(folder, train=1, val=count, per_class=count // 12)
        return folder

    def labelling(self, count: int, method: str) -> list[Any]:
        object_centric = self.shapes(count) / "object_centric"
        return [
            "pseudo-label",
            self.checkpoint,
            object_centric,
            "--output",
            self.out / "labels.json",
            "--method",
            method,
            *LORE,
        ]

    def evaluating(self, count: int) -> list[Any]:
        folder = self.shapes(count)
        data = ["DATASETS.TEST", folder / "val.json", "DATASETS.IMAGE_ROOT", folder / "images"]
        return [
            "train",
            "demo",
            "--eval-only",
            *data,
            "MODEL.WEIGHTS",
            self.checkpoint,
            "OUTPUT_DIR",
            self.out,
        ]

    def coco_lt(self, count: int) -> list[Any]:
        file = msgspec.json.decode(self.inputs.annotations(count).read_bytes())
        file["categories"] = file["categories"][:80]
        for annotation in file["annotations"]:
            annotation["category_id"] = annotation["category_id"] % 80 + 1
        (path := self.inputs.folder / "coco.json").write_bytes(msgspec.json.encode(file))
        return ["coco-lt", path, "--output", self.out / "coco_lt.json"]

    def reporting(self, count: int, runs: int) -> list[Any]:
        """On a folder laid out as an evaluation leaves one."""
        annotations, folder = self.inputs.annotations(count), self.inputs.folder / f"run_{count}"
        if not folder.exists():
            store = load_store(annotations)
            cfg = as_dict(load_config("lvis_v1/r50_cab", ["DATASETS.TEST", str(annotations)]))
            outputs, classes = run_folder.outputs_in(folder), count_classes([store])
            run_folder.Description(cfg, classes, str(folder), trained=False).write(outputs)
            (predictions,) = run_folder.prediction_files(folder, [str(annotations)])
            predictions.symlink_to(self.inputs.results(count))
            scores = Scorer(store, Protocol.of(store))(read_results(predictions, store))
            run_folder.write_json(outputs, folder / run_folder.RESULTS, {str(annotations): scores})
        return ["report", *[folder] * runs, "--output", self.out / "report.html"]

    def all(self) -> dict[str, tuple[int, Callable[[int], list[Any]]]]:
        """Each row's smaller number of images, and its command."""
        output = ("--output", self.out)
        return {
            "check": (11_850, self.checking),
            "check --images": (500, lambda n: ["check", self.inputs.annotations(n)]),
            "score": (2000, self.scoring),
            "score fixed": (200, lambda n: self.scoring(n, "--metrics", "fixed")),
            "score pool": (200, lambda n: self.scoring(n, "--metrics", "pool")),
            "score boundary": (200, lambda n: self.scoring(n, "--metrics", "boundary")),
            "coco-lt": (2000, self.coco_lt),
            "mosaic": (240, lambda n: ["mosaic", self.shapes(n) / "object_centric", *output]),
            "pseudo-label": (240, lambda n: self.labelling(n, "calibrated-relabelled")),
            "pseudo-label lore": (240, lambda n: self.labelling(n, "lore")),
            "eval-only": (240, self.evaluating),
            "predict": (
                240,
                lambda n: ["predict", self.checkpoint, self.shapes(n) / "images", *output],
            ),
            "report": (2000, lambda n: self.reporting(n, 1)),
            "report of two": (2000, lambda n: self.reporting(n, 2)),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", help="only these")
    parser.add_argument(
        "--checkpoint",
        type=Path,
        default=Path("output/demo/run/model_final.pth"),
        help="`make demo`'s",
    )
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        commands = Commands(Workloads(folder, None, None), args.checkpoint)
        for title, (small, make) in commands.all().items():
            if title in (args.rows or [title]):
                figures: list[Any] = []
                for count in (small, 10 * small):
                    for old in (commands.out, folder / "cache"):
                        shutil.rmtree(old, ignore_errors=True)
                    figures += [
                        count,
                        *in_fresh_process("host.py", "command", make(count), folder / "cache")[:2],
                    ]
                rows.append([title, *figures])
                print(
                    *(round(x, 2) if isinstance(x, float) else x for x in rows[-1]), file=sys.stderr
                )
    print(f"{hardware()}\n{table(['command', *['images', 's', 'GiB'] * 2], rows)}")


if __name__ == "__main__":
    main()
