"""The whole method on generated data: `python -m longtail.demo FOLDER`."""

import sys
from pathlib import Path

import cv2

from longtail.cli import main
from longtail.cli.reporting import reporting
from longtail.data.synthetic import dataset_files, dataset_overrides
from longtail.drawing import contact_sheet, encode_image
from longtail.inference.prediction_files import PredictionFiles
from longtail.outputs import Outputs


def demo(folder: Path) -> None:
    """A stopped demo continues from where it was, and a finished one shows its results again."""
    data, run, predicted = folder / "data", folder / "run", folder / "predictions"
    sheet = folder / "detections.png"
    files = {data / name: content for name, content in dataset_files(500, 100, per_class=30)}
    scenes = [path for path in files if path.name.startswith("val_")][:9]
    drawings = [predicted / "pictures" / path.name for path in scenes]

    outputs = Outputs(folder, "demo", option="folder", durable=False)
    expected = files | {sheet: _sheet_of(drawings)}
    outputs.adopt(p for p, content in expected.items() if p.is_file() and p.read_bytes() == content)
    outputs.check(expected)
    for path, content in files.items():
        if not outputs.owns(path) or path.read_bytes() != content:
            outputs.write_bytes(path, content)
    inputs = list(map(str, scenes))
    PredictionFiles(inputs, predicted, draw=True, yolo=False)  # to refuse before the training

    main(["train", "demo", "--resume", *dataset_overrides(data), "OUTPUT_DIR", str(run)])
    outputs.remove(sheet)  # while the drawings that it is known by are there
    main(["predict", str(run), *inputs, "--output", str(predicted)])
    outputs.write_bytes(sheet, _sheet_of(drawings))
    print(f"Its detections: {sheet}\nIts report:     {run / 'report.html'}")


def _sheet_of(drawings: list[Path]) -> bytes:
    images = [cv2.imread(path) for path in drawings if path.is_file()]
    readable = [image for image in images if image is not None]
    return encode_image(contact_sheet(readable, columns=3), ".png") if readable else b""


if __name__ == "__main__":
    with reporting():
        demo(Path(sys.argv[1]))
