"""Grouping runs that differ only in their seed."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

import msgspec

from longtail.config import as_dict, flatten
from longtail.report.saved_run import SavedRun

# Keys that say where and how fast a run is computed, and not what it learns.
_INCIDENTAL = (
    "CUDNN_BENCHMARK",
    "DATALOADER.NUM_WORKERS",
    "MODEL.DEVICE",
    "OUTPUT_DIR",
    "SEED",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.KEEP_CHECKPOINTS",
    "TEST.EVAL_PERIOD",
    "TEST.IMS_PER_BATCH",
)


def group_by_seed(runs: Sequence[SavedRun]) -> dict[str, list[SavedRun]]:
    """The groups by name, in the order of their first runs.

    Two runs with the same seed are not independent samples, so they never share a group.
    """
    groups: list[tuple[str, list[SavedRun]]] = []
    for run in runs:
        recipe = _recipe(run)
        for their_recipe, members in groups:
            if their_recipe == recipe and all(other.seed != run.seed for other in members):
                members.append(run)
                break
        else:
            groups.append((recipe, [run]))
    names = [_common_name(members) for _, members in groups]
    uses = Counter(names)
    return {
        name if name and uses[name] == 1 else ", ".join(run.name for run in members): members
        for name, (_, members) in zip(names, groups, strict=True)
    }


def _recipe(run: SavedRun) -> str:
    """All that must be equal: the config, the training data, the test, and how far it got."""
    ignored = _INCIDENTAL if run.is_trained else (*_INCIDENTAL, "MODEL.WEIGHTS")
    stages = [
        (name, {key: as_dict(value) for key, value in flatten(cfg).items() if key not in ignored})
        for name, cfg in run.stages
    ]
    tests = [record.annotations_digest for record in run.final.provenance.values()]
    text = json.dumps([stages, msgspec.to_builtins(run.classes), list(run.results), tests])
    own_folder = json.dumps(os.path.join(run.stages[0].cfg.OUTPUT_DIR, ""))[:-1]
    return text.replace(own_folder, '"')  # a validation split that the run made is saved there


def _common_name(runs: Sequence[SavedRun]) -> str:
    """What the folders' names share: "cab" of cab_seed1 and cab_seed2, or of cab/1 and cab/2."""
    if len(runs) == 1:
        return runs[0].name
    words = [re.findall(r"\d+|[^\W\d_]+|.", str(run.folder)) for run in runs]
    common = takewhile(lambda own: len(set(own)) == 1, zip(*words, strict=False))
    shared = "".join(own[0] for own in common)
    return os.path.basename(re.sub(r"([\W_]+(seed|run|s))?[\W_]*$", "", shared))
