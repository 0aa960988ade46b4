"""Times reading YOLO and Pascal VOC label files, beside supervision's loaders.

supervision is not a dependency. Install it apart, so that it brings no second OpenCV:

    pip install --no-deps --target peer supervision defusedxml pydeprecate av scipy
    pip install --target peer requests
    PYTHONPATH=peer python benchmarks/formats.py

Each reading is in a fresh process, and its figure is CPU time without imports. The files are in
the operating system's cache. Both libraries must return every box.
"""

import argparse
import io
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import cpu_name, in_fresh_process, serve
from PIL import Image

WIDTH, HEIGHT, CLASSES, BOXES_PER_IMAGE = 640, 480, 80, 7
_MAX_LINKS = 10_000  # to one file; file systems allow few more


def write_datasets(folder: Path, count: int) -> None:
    """The same random boxes in both formats. The images are links to one flat JPEG."""
    rng, jpeg = np.random.default_rng(0), io.BytesIO()
    Image.new("RGB", (WIDTH, HEIGHT)).save(jpeg, "JPEG")
    for name in ("images", "labels", "Annotations"):
        (folder / name).mkdir()
    names = [f"class {number}" for number in range(CLASSES)]
    (folder / "data.yaml").write_text(f"train: images\nnames: {names}\n")
    for number in range(count):
        image = folder / "images" / f"{number:06d}.jpg"
        if number % _MAX_LINKS == 0:
            (original := image).write_bytes(jpeg.getvalue())
        else:
            os.link(original, image)
        sizes = rng.integers(8, 200, (BOXES_PER_IMAGE, 2))
        corners = rng.integers(1, [WIDTH, HEIGHT] - sizes)
        boxes = np.column_stack([rng.integers(CLASSES, size=len(sizes)), corners, sizes]).tolist()
        (folder / "labels" / f"{image.stem}.txt").write_text(_yolo_text(boxes))
        (folder / "Annotations" / f"{image.stem}.xml").write_text(_voc_text(image.name, boxes))


def _yolo_text(boxes: list[list[int]]) -> str:
    return "".join(
        f"{label} {(x + w / 2) / WIDTH:.6f} {(y + h / 2) / HEIGHT:.6f} "
        f"{w / WIDTH:.6f} {h / HEIGHT:.6f}\n"
        for label, x, y, w, h in boxes
    )


def _voc_text(name: str, boxes: list[list[int]]) -> str:
    objects = "".join(
        f"<object><name>class {label}</name><difficult>0</difficult><bndbox><xmin>{x}</xmin>"
        f"<ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
        for label, x, y, w, h in boxes
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height><depth>3</depth></size>"
    return f"<annotation><filename>{name}</filename>{size}\n{objects}</annotation>\n"


def longtail(folder: str, kind: str, boxes: int) -> float:
    from longtail.data.datasets import load_dataset

    start = time.process_time()
    dataset = load_dataset(f"{folder}/{'data.yaml' if kind == 'yolo' else 'Annotations'}")
    seconds = time.process_time() - start
    assert len(dataset.store.boxes) == boxes
    return seconds


def supervision(folder: str, kind: str, boxes: int) -> float:
    from supervision import DetectionDataset

    start = time.process_time()
    if kind == "yolo":
        paths = (f"{folder}/{name}" for name in ("images", "labels", "data.yaml"))
        dataset = DetectionDataset.from_yolo(*paths)
    else:
        dataset = DetectionDataset.from_pascal_voc(f"{folder}/images", f"{folder}/Annotations")
    seconds = time.process_time() - start
    assert sum(map(len, dataset.annotations.values())) == boxes
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=100_000, help="label files in each format")
    count = parser.parse_args().files
    print(f"{count:,} files of {BOXES_PER_IMAGE} boxes; CPU seconds on {cpu_name()}")
    with tempfile.TemporaryDirectory() as temporary:
        folder, cache = Path(temporary, "data"), Path(temporary, "cache")
        folder.mkdir()
        write_datasets(folder, count)
        for kind in ("yolo", "voc"):
            peer, first, second = (
                in_fresh_process(
                    "formats.py", reader, [folder, kind, count * BOXES_PER_IMAGE], cache
                )[0]
                for reader in ("supervision", "longtail", "longtail")
            )
            print(
                f"{kind:4}  supervision {peer:.1f}  longtail {first:.1f} ({peer / first:.1f}×)  "
                f"cached {second:.1f} ({peer / second:.0f}×)",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] in (["longtail"], ["supervision"]):
        serve({"longtail": longtail, "supervision": supervision})
    else:
        main()
