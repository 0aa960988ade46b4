"""`train_net.py`, except that every rank saves its own model at the end of each stage."""

import sys

import torch
from detectron2.utils import comm

from longtail.cli import main
from longtail.engine.stage import StageRun

test = StageRun.test


def save_and_test(stage, model):
    torch.save(model.state_dict(), stage.folder / f"rank{comm.get_rank()}.pt")
    test(stage, model)


StageRun.test = save_and_test

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
