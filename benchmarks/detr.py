"""The peer: DETR-R50, trained on COCO, fine-tuned for a set time. Needs transformers and scipy.

The optimiser is that of DETR's paper, and the rate falls tenfold for the last fifth of the time.
Images keep their own size: at DETR's usual 800 pixels, a CPU would take a third of the steps.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import DetrForObjectDetection, DetrImageProcessor

from longtail.data.datasets import Dataset, load_dataset, object_labels
from longtail.data.sources import Scenes
from longtail.torch_private import has_bf16_instructions

WEIGHTS, BATCH, LONGEST = "facebook/detr-resnet-50", 2, 640


def train(model: Any, processor: Any, dataset: Dataset, seconds: float, seed: int) -> int:
    """Until the process has used `seconds` of the processor. Returns the number of steps."""
    names = [category.name for category in dataset.store.categories]
    scenes = Scenes([dataset], object_labels([dataset], names), skip_empty=True, rgb=True)
    scenes.with_masks = False
    named = list(model.named_parameters())
    groups = [
        {"params": [value for name, value in named if "backbone" not in name], "lr": 1e-4},
        {"params": [value for name, value in named if "backbone" in name], "lr": 1e-5},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda _: 1 if time.process_time() < 0.8 * seconds else 0.1
    )
    rng, steps, order = np.random.default_rng(seed), 0, list[int]()
    while time.process_time() < seconds:
        order = order if len(order) >= BATCH else rng.permutation(len(scenes)).tolist()
        samples = [scenes.open(order.pop(), shrunk).sample(False) for _ in range(BATCH)]
        labels = [
            {
                "class_labels": torch.from_numpy(sample.classes),
                "boxes": centred(sample.boxes, sample.image.shape),
            }
            for sample in samples
        ]
        inputs = processor([sample.image for sample in samples], return_tensors="pt")
        optimizer.zero_grad()
        (loss := model(**inputs, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        if (steps := steps + 1) % 20 == 0:
            print(f"step {steps}, {time.process_time():.0f} s, loss {loss.item():.2f}", flush=True)
    return steps


def shrunk(size: np.ndarray) -> np.ndarray:
    return size * min(LONGEST / size.max(), 1)


def centred(corners: np.ndarray, shape: tuple[int, ...]) -> torch.Tensor:
    """DETR's form of a box: its centre and size, as shares of the image's."""
    boxes = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    return torch.from_numpy(boxes / (shape[1::-1] * 2)).float()


@torch.no_grad()
def predict(model: Any, processor: Any, dataset: Dataset, names: list[str]) -> list[dict[str, Any]]:
    """Each image's best 300 pairs of query and class, and not one class a query."""
    ids, results = {category.name: category.id for category in dataset.store.categories}, []
    for image, size in enumerate(dataset.sizes):
        pixels = dataset.open(image).pixels(tuple(shrunk(size).round().astype(int).tolist()))
        outputs = model(**processor(pixels[..., ::-1].copy(), return_tensors="pt"))
        boxes = outputs.pred_boxes[0] * torch.from_numpy(np.tile(size[::-1], 2))
        boxes[:, :2] -= boxes[:, 2:] / 2
        chances = outputs.logits[0].softmax(1)[:, :-1].flatten()
        for place in chances.argsort(descending=True)[:300].tolist():
            query, label = divmod(place, len(names))
            found = {"bbox": boxes[query].tolist(), "score": chances[place].item()}
            where = {"image_id": dataset.store.image_id(image), "category_id": ids[names[label]]}
            results.append(where | found)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("tests", nargs="+")
    parser.add_argument("--images", default="")
    parser.add_argument("--minutes", type=float, required=True, help="of training")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    dataset = load_dataset(args.train, args.images)
    names = [category.name for category in dataset.store.categories]
    processor = DetrImageProcessor(do_resize=False)
    model = DetrForObjectDetection.from_pretrained(
        WEIGHTS,
        id2label=dict(enumerate(names)),
        auxiliary_loss=True,
        use_pretrained_backbone=False,
        ignore_mismatched_sizes=True,
    )
    # As own_data does. The heads stay in float32, where boxes are exact.
    model.model.forward = torch.autocast("cpu", enabled=has_bf16_instructions())(
        model.model.forward
    )
    model.to(memory_format=torch.channels_last)
    steps = train(model.train(), processor, dataset, 60 * args.minutes, args.seed)
    for number, name in enumerate(args.tests):
        results = predict(model.eval(), processor, load_dataset(name, args.images), names)
        (args.output / f"predictions_{number}.json").write_text(json.dumps(results))
    (args.output / "steps.txt").write_text(str(steps))


if __name__ == "__main__":
    main()
