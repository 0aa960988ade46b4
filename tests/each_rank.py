"""`train_net.py`, except that every rank saves its own model at the end of each stage."""

import sys

import torch
from detectron2.utils import comm

from longtail.cli import main
from longtail.engine.run import Run

test = Run._test


def save_and_test(run, model, stage):
    torch.save(model.state_dict(), run.folder / stage.name / f"rank{comm.get_rank()}.pt")
    test(run, model, stage)


Run._test = save_and_test

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
