"""The doctor's checks. Each prints its findings, and exits with a message if it fails."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from torchvision.ops import nms

from longtail.acceleration.device import choose_device, choose_precision, unusable_gpu
from longtail.config import load_config, stages_of
from longtail.data.synthetic import write_dataset
from longtail.doctor import FINDINGS
from longtail.engine.launch import Cluster, launch
from longtail.engine.run_data import RunData
from longtail.engine.step import training_step
from longtail.inference.batched import checked_layers, detect_batch
from longtail.modeling import LongTailRCNN, build_model
from longtail.training import Job

STEPS = 4
# The kernels' launches, and so their needs, are then those of the LVIS recipes.
_LVIS_WIDTHS = (
    *("MODEL.FPN.OUT_CHANNELS", "256"),
    *("MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", "7"),
    *("MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION", "14"),
    *("MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME", "Seesaw"),
    *("INPUT.MIN_SIZE_TRAIN", "256", "INPUT.MAX_SIZE_TRAIN", "512"),
)


def installation(folder: Path) -> None:
    bf16 = choose_precision(load_config("smoke"), torch.device("cpu")) == torch.bfloat16
    print(f"CPU: {os.cpu_count()} cores, {'with' if bf16 else 'without'} bf16 instructions.")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        details = f"sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        print(f"GPU {index}: {gpu.name}, {details}, CUDA {torch.version.cuda}.")
    if problem := unusable_gpu():
        sys.exit(problem)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    nms(torch.rand(2, 4, device=device), torch.rand(2, device=device), 0.5)
    _compare_with_detectron2()
    print("The batched model gives detectron2's detections.")


@torch.no_grad()
def _compare_with_detectron2() -> None:
    settings = ["MODEL.ROI_HEADS.NUM_CLASSES", 5, "MODEL.ROI_BOX_HEAD.SHARING.ALPHA", 0]
    cfg = load_config("smoke", settings)
    torch.manual_seed(0)
    stock, ours = GeneralizedRCNN(cfg).eval(), LongTailRCNN(cfg).eval()
    ours.load_state_dict(stock.state_dict())
    inputs = [{"image": torch.randint(0, 256, (3, 64, 96), dtype=torch.uint8)}]
    expected, found = (model(inputs)[0]["instances"] for model in (stock, ours))
    torch.testing.assert_close(found.scores, expected.scores, atol=1e-3, rtol=0)


def training(folder: Path) -> None:
    dataset = write_dataset(folder, train=16, val=4, per_class=1)
    run_cfg = load_config("smoke", [*dataset, *_LVIS_WIDTHS, "STAGES", "{}", "SEED", 0])
    if faults := _train_and_detect(run_cfg):
        sys.exit("\n".join(f"{name}: {fault}." for name, fault in faults.items()))


def _train_and_detect(run_cfg: CfgNode) -> dict[str, str]:
    """Returns why each layer of the fast path that was dropped was dropped."""
    ((_, cfg),), data = stages_of(run_cfg), RunData(stages_of(run_cfg))
    device = choose_device(cfg)
    model = build_model(cfg, data.classes).place(device)
    batches = data.batches(cfg, 0, model.size_divisibility)
    with training_step(cfg, model, steps_left=10**9) as step:  # long enough to compile
        losses = [step(batches(number).parts, number) for number in range(STEPS)]
        layers = step.fast_path.layers
        passed = layers.names
    if not torch.stack([loss for each in losses for loss in each.values()]).isfinite().all():
        sys.exit("A loss is not finite.")
    precision = str(choose_precision(cfg, device)).removeprefix("torch.")
    print(f"Took {STEPS} steps on {device.type} in {precision}.")
    if device.type == "cuda":
        print(f"These agree with their plain forms: {', '.join(passed) or 'none'}.")
        if not passed and not layers.faults:
            sys.exit("The fast path needs Triton, and a GPU of compute capability 7.0 or more.")
    else:
        print("A CPU uses no kernels, compiled regions or graphs, so there are none to compare.")

    batch = batches(0).parts[0].to(device)
    print(f"Inference gave {int(detect_batch(model.eval(), cfg, batch).valid.sum())} detections.")
    in_inference = checked_layers(model, cfg, batch).faults
    return layers.faults | {f"{name}, in inference": why for name, why in in_inference.items()}


def two_processes(folder: Path) -> None:
    device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    dataset = write_dataset(folder, train=16, val=4, per_class=1)
    settings = ["STAGES", "{}", "MODEL.DEVICE", device, "OUTPUT_DIR", str(folder / "run")]
    job = Job.for_config("smoke", [*dataset, *settings], resume=False)
    launch(job.train, Cluster(per_machine=2), on_gpus=device == "cuda")
    print(f"A run on 2 × {device} trained, saved and evaluated.")


if __name__ == "__main__":
    scratch = Path(sys.argv[2])
    with (scratch / FINDINGS).open("w", buffering=1) as file, redirect_stdout(file):
        globals()[sys.argv[1]](scratch)
