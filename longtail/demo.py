"""The whole method on generated data: `python -m longtail.demo FOLDER`."""

import sys
from pathlib import Path

import cv2

from longtail.cli import main
from longtail.data.synthetic import write_dataset
from longtail.drawing import contact_sheet, save_image


def demo(folder: Path) -> None:
    """A stopped demo goes on from where it was, and a finished one shows its results again."""
    data, run, drawn = folder / "data", folder / "run", folder / "predictions"
    dataset = write_dataset(data, train=500, val=100, per_class=30)
    main(["train", "--config-file", "demo", "--resume", *dataset, "OUTPUT_DIR", str(run)])

    scenes = [str(path) for path in sorted(data.glob("images/val_*"))[:9]]
    main(["predict", str(run), *scenes, "--output", str(drawn), "--threshold", "0.5"])
    pictures = [cv2.imread(str(path)) for path in sorted(drawn.glob("pictures/*"))]
    save_image(folder / "detections.png", contact_sheet(pictures, columns=3))  # type: ignore[arg-type]
    print(f"Its detections: {folder / 'detections.png'}\nIts report:     {run / 'report.html'}")


if __name__ == "__main__":
    demo(Path(sys.argv[1]))
