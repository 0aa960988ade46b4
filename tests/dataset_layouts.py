"""One small dataset, written as each annotation tool lays it out."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from longtail.data.datasets import load_dataset

WIDTH, HEIGHT = 80, 50
NAMES = ["no", "hot dog", "écrou"]
# Each image's objects, as a class's number and the box's corners.
DATA = {
    "train": {"a": [(0, 4, 5, 30, 25), (2, 40, 10, 80, 50)], "b.1": [(1, 0, 0, 20, 40)], "c": []},
    "val": {"d": [(1, 8, 6, 48, 36), (0, 50, 20, 70, 30)], "e": [(2, 10, 10, 30, 30)]},
}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def png(pixels=None):
    file = io.BytesIO()
    Image.fromarray(np.zeros((HEIGHT, WIDTH), np.uint8) if pixels is None else pixels).save(
        file, "PNG"
    )
    return file.getvalue()


def yolo_text(name, objects):
    boxes = [(c, (a + x) / 2, (b + y) / 2, x - a, y - b) for c, a, b, x, y in objects]
    lines = [f"{c} {x / WIDTH} {y / HEIGHT} {w / WIDTH} {h / HEIGHT}" for c, x, y, w, h in boxes]
    return "\n".join(lines)


def yolo_polygon_text(name, objects):
    corners = [(c, a / WIDTH, b / HEIGHT, x / WIDTH, y / HEIGHT) for c, a, b, x, y in objects]
    return "".join(f"{c} {a} {b} {x} {b} {x} {y} {a} {y}\r\n" for c, a, b, x, y in corners)


def voc_text(name, objects, extra=""):
    boxes = "".join(
        f"<object><name>{NAMES[c]}</name>{extra}<bndbox><xmin>{a}</xmin><ymin>{b}</ymin>"
        f"<xmax>{x}</xmax><ymax>{y}</ymax></bndbox></object>"
        for c, a, b, x, y in objects
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation><filename>stale.jpg</filename>{size}{boxes}</annotation>"


def labelme_file(name, shapes):
    size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    return json.dumps({"shapes": shapes, "imagePath": f"..\\{name}.png", "imageData": None} | size)


def labelme_text(name, objects):
    shapes = [
        {"label": NAMES[c], "points": [[x, b], [a, y]], "shape_type": "rectangle", "group_id": None}
        for c, a, b, x, y in objects
    ]
    return labelme_file(name, shapes)


def labelme_xml_text(name, objects):
    shapes = "".join(
        f"<object><name>{NAMES[c]}</name><deleted>0</deleted><type>bounding_box</type><polygon>"
        f"<pt><x>{a}</x><y>{b}</y></pt><pt><x>{x}</x><y>{y}</y></pt></polygon></object>"
        for c, a, b, x, y in objects
    )
    size = f"<imagesize><nrows>{HEIGHT}</nrows><ncols>{WIDTH}</ncols></imagesize>"
    return f"<annotation><filename>{name}.png</filename>{size}{shapes}</annotation>"


def coco_text(images):
    size = {"height": HEIGHT, "width": WIDTH}
    return json.dumps(
        {
            "images": [
                {"id": n, "file_name": f"{name}.png"} | size for n, name in enumerate(images)
            ],
            "categories": [{"id": n + 1, "name": name} for n, name in enumerate(NAMES)],
            "annotations": [
                {"image_id": n, "category_id": c + 1, "bbox": [a, b, x - a, y - b]}
                for n, objects in enumerate(images.values())
                for c, a, b, x, y in objects
            ],
        }
    )


def lines(pattern, split):
    return lambda data: "".join(pattern.format(name) + "\n" for name in data[split])


LIST = f"names: [{', '.join(NAMES)}]\n"
MAPPING = "names:\n" + "".join(f"  {n}: {name}\n" for n, name in enumerate(NAMES))
CLASSES = "\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n"
# The folder of the images, the label files, what writes them, and other files.
LAYOUTS = {
    "Ultralytics": (
        "images/{split}",
        "labels/{split}/{name}.txt",
        yolo_text,
        {"my.yaml": f"path: ../my\ntrain: images/train\nval: images/val\ntest:\n{MAPPING}"},
    ),
    "Ultralytics, from another machine": (
        "images/{split}",
        "labels/{split}/{name}.txt",
        yolo_polygon_text,
        {"data.yaml": f"train: [C:\\my\\images\\train]\nval: /content/my/images/val/\n{LIST}"},
    ),
    "Roboflow YOLO": (
        "{long}/images",
        "{long}/labels/{name}.txt",
        yolo_text,
        {"data.yaml": f"train: ../train/images\nval: ../valid/images\n{LIST}", "README.txt": "Hi"},
    ),
    "Roboflow Darknet": (
        "{long}",
        "{long}/{name}.txt",
        yolo_text,
        {"train/_darknet.labels": CLASSES, "valid/_darknet.labels": CLASSES},
    ),
    "CVAT YOLO": (
        "obj_{long}_data",
        "obj_{long}_data/{name}.txt",
        yolo_text,
        {
            "obj.names": CLASSES,
            "train.txt": lines("data/obj_train_data/{}.png", "train"),
            "valid.txt": lines("data/obj_valid_data/{}.png", "val"),
        },
    ),
    "YOLO with lists of images": (
        "images",
        "labels/{name}.txt",
        yolo_text,
        {
            "data.yaml": f"path: .\ntrain: Train.txt\nValidation: lists/b.txt\n{MAPPING}",
            "Train.txt": lines("./images/{}.png", "train"),
            "lists/b.txt": lines("data/images/{}.png", "val"),
        },
    ),
    "labelImg YOLO": (
        "photos/{split}",
        "yolo/{split}/{name}.txt",
        yolo_text,
        {"yolo/train/classes.txt": CLASSES, "yolo/val/classes.txt": CLASSES},
    ),
    "Label Studio YOLO": (
        "{split}/images",
        "{split}/labels/{name}.txt",
        yolo_text,
        {"classes.txt": CLASSES, "notes.json": '{"categories": [], "info": {}}'},
    ),
    "VOC and CVAT": (
        "VOC/JPEGImages",
        "VOC/Annotations/{name}.xml",
        voc_text,
        {
            "VOC/ImageSets/Main/train.txt": lines("{}", "train"),
            "VOC/ImageSets/Main/val.txt": lines("{}", "val"),
            "VOC/ImageSets/Main/trainval.txt": lines("{}", "val"),
            "VOC/ImageSets/Main/no_test.txt": lines("{} -1", "val"),
            "VOC/SegmentationClass/a.png": "",
        },
    ),
    "Roboflow and labelImg VOC": (
        "{long}",
        "{long}/{name}.xml",
        voc_text,
        {"classes.txt": CLASSES},
    ),
    "LabelMe": ("{split}", "{split}/{name}.json", labelme_text, {}),
    "CVAT LabelMe": ("{split}", "{split}/{name}.xml", labelme_xml_text, {}),
    "Roboflow COCO": ("{long}", "{long}/_annotations.coco.json", coco_text, {}),
    "CVAT COCO": ("images/{long}", "annotations/instances_{long}.json", coco_text, {}),
    "COCO": (
        "{split}2017",
        "annotations/instances_{split}2017.json",
        coco_text,
        {"annotations/captions_val2017.json": '{"images": [], "annotations": []}'},
    ),
}


def write(folder, layout, data=DATA):
    images, labels, text, others = LAYOUTS[layout]
    for split, own in data.items():
        words = {"split": split, "long": split.replace("val", "valid")}
        for name, objects in own.items():
            put(folder / images.format(**words) / f"{name}.png", png())
            content = text(own) if text is coco_text else text(name, objects)
            put(folder / labels.format(name=name, **words), content)
    for name, content in others.items():
        put(folder / name, content(data) if callable(content) else content)
    return folder


def read(name, image_root=""):
    """The dataset in the form of one of DATA's splits."""
    dataset = load_dataset(str(name), str(image_root))
    store, found = dataset.store, {}
    assert dataset.sizes.tolist() == [[HEIGHT, WIDTH]] * len(dataset)
    for image, path in enumerate(dataset.paths):
        objects, boxes = store.labelled(image, store.category)
        labels = [NAMES.index(store.categories[n].name) for n in store.category[objects]]
        found[Path(os.fsdecode(path)).stem] = [
            (label, *box) for label, box in zip(labels, boxes.round(2).tolist(), strict=True)
        ]
    return found


def zipped(folder):
    return Path(shutil.make_archive(str(folder), "zip", folder.parent, folder.name))


ONE_OF_EACH = [
    "Roboflow YOLO",
    "Ultralytics, from another machine",
    "VOC and CVAT",
    "LabelMe",
    "COCO",
]
