"""Inputs of LVIS's shape and any size, made by repeating a small sample."""

import json
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from longtail import ops
from longtail.config import load_config
from longtail.data.datasets import load_dataset
from longtail.data.images import ImageFile
from longtail.data.synthetic import write_dataset
from longtail.modeling import LongTailRCNN
from longtail.structures.batch import Sample, collate
from longtail.structures.classes import Category, Classes

NUM_CLASSES = 1203
USUAL_SAMPLE = Path(__file__).parents[2] / "shared/data/lvis100/lvis_val_with_images.json"


class Workloads:
    """Makes each input once, in `folder`."""

    def __init__(self, folder: Path, sample: Path | None, image_root: Path | None) -> None:
        self.folder = folder
        self.is_generated = sample is None and not USUAL_SAMPLE.exists()
        if self.is_generated:
            write_dataset(folder / "sample", train=1, val=60, per_class=0, side=480)
            sample, image_root = folder / "sample" / "val.json", folder / "sample" / "images"
        self.sample = sample or USUAL_SAMPLE
        self.images = [
            Path(p.decode()).resolve()
            for p in load_dataset(str(self.sample), str(image_root or "")).paths
        ]
        (folder / "images").mkdir(exist_ok=True)
        for number, file in enumerate(self.images):
            if not (link := folder / "images" / f"{number}.jpg").exists():
                link.symlink_to(file)

    def annotations(self, count: int) -> Path:
        """Classes rotate from copy to copy, so that all of them occur."""
        path = self.folder / f"annotations_{count}.json"
        if path.exists():
            return path
        sample = json.loads(self.sample.read_bytes())
        originals = sorted(sample["images"], key=lambda image: image["id"])
        objects: dict[int, list[Any]] = {image["id"]: [] for image in originals}
        for annotation in sample["annotations"]:
            annotation["segmentation"] = msgspec.Raw(
                json.dumps(annotation["segmentation"]).encode()
            )
            objects[annotation["image_id"]].append(annotation)
        images: list[Any] = []
        annotations: list[Any] = []
        for number in range(count):
            copy, place = divmod(number, len(originals))
            image = originals[place] | {"id": number + 1, "file_name": f"images/{place}.jpg"}
            image["coco_url"] = f"/{image['file_name']}"
            for key in ("neg_category_ids", "not_exhaustive_category_ids"):
                image[key] = [
                    (category + copy) % NUM_CLASSES + 1 for category in image.get(key, ())
                ]
            images.append(image)
            for annotation in objects[originals[place]["id"]]:
                category = (annotation["category_id"] + copy) % NUM_CLASSES + 1
                ids = {"id": len(annotations) + 1, "image_id": number + 1, "category_id": category}
                annotations.append(annotation | ids)
        categories = [
            {"id": n, "name": f"class {n}", "frequency": "rcf"[n % 3]}
            for n in range(1, NUM_CLASSES + 1)
        ]
        path.write_bytes(
            msgspec.json.encode(
                {"images": images, "annotations": annotations, "categories": categories}
            )
        )
        return path

    def results(self, count: int) -> Path:
        """300 boxes and masks an image: near its objects, and of its negative and other classes."""
        path = self.folder / f"results_{count}.json"
        if path.exists():
            return path
        store, rng = load_dataset(str(self.annotations(count))).store, np.random.default_rng(0)
        axis = torch.linspace(-1, 1, 28) ** 2
        disc, shapes = (1.5 - axis - axis[:, None]).expand(300, -1, -1), {}
        with path.open("wb") as file:
            for image in range(count):
                objects, size = store.objects(image), store.sizes[image]
                place = image % len(self.images)
                if place not in shapes:
                    near = rng.integers(0, max(len(objects), 1), 300)
                    boxes = store.boxes[objects[near]] if len(objects) else np.full((300, 4), 50.0)
                    boxes = boxes + rng.normal(0, 0.1, (300, 4)) * np.tile(boxes[:, 2:], 2)
                    corners = torch.tensor(
                        np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:].clip(1)])
                    ).float()
                    masks = ops.encode_masks(disc, corners, torch.tensor(size).expand(300, 2))
                    shapes[place] = near, boxes.round(2).tolist(), masks
                near, box_list, masks = shapes[place]
                classes = rng.integers(0, NUM_CLASSES, 300)
                if len(
                    negatives := store.negatives[slice(*store.negative_starts[image : image + 2])]
                ):
                    classes[60:90] = rng.choice(negatives, 30)
                if len(objects):
                    classes[:60] = store.category[objects[near[:60]]]
                rows = zip(
                    (classes + 1).tolist(), box_list, rng.random(300).tolist(), masks, strict=True
                )
                records = [
                    {
                        "image_id": image + 1,
                        "category_id": category,
                        "bbox": box,
                        "score": score,
                        "segmentation": {"size": size.tolist(), "counts": mask},
                    }
                    for category, box, score, mask in rows
                ]
                file.write((b"," if image else b"[") + msgspec.json.encode(records)[1:-1])
            file.write(b"]")
        return path

    @torch.no_grad()
    def weights(self) -> Path:
        """Random weights, in detectron2's layout, that load inference as trained ones do.

        About 10,000 candidates an image pass the score threshold, and masks are solid.
        """
        path = self.folder / "weights.pth"
        if path.exists():
            return path
        torch.manual_seed(0)
        classes = Classes.uncounted([Category(n, str(n)) for n in range(NUM_CLASSES)])
        model = LongTailRCNN(
            load_config("lvis_v1/r50_rfs", ["MODEL.PIXEL_STD", [57] * 3]), classes
        ).eval()
        for name, buffer in model.named_buffers():
            if name.endswith("conv3.norm.weight"):
                buffer.fill_(0.3)  # keeps the features within half precision's range
        model.roi_heads.mask_head.predictor.bias.fill_(2)

        classifier, seen = model.roi_heads.box_predictor.cls_score, []
        classifier.register_forward_hook(lambda _, __, logits: seen.append(logits[0]))
        model.detect(
            collate([Sample(ImageFile.open(str(self.images[0])).pixels())], 32), masks=False
        )
        logits = seen[0] * 2 / seen[0].std()
        classifier.weight *= 2 / seen[0].std()
        while (logits.softmax(1)[:, :-1] > 1e-4).sum() > 10_000:
            logits[:, -1] += 0.1
            classifier.bias[-1] += 0.1
        torch.save({"model": model.state_dict()}, path)
        return path
