"""The shipped recipes. Running this file rewrites the tree in configs/README.md."""

import re
from collections import defaultdict
from functools import cache

from helpers import ROOT, bases_of

from longtail.config import load_config, stages_of, validate
from longtail.config.loading import recipes

README = ROOT / "configs" / "README.md"
RECIPES = [name for name in recipes() if not name.startswith("parts/")]

loaded = cache(load_config)


def test_every_shipped_config_is_valid():
    for name in RECIPES:
        validate(loaded(name))


def test_every_recipe_is_in_the_docs_and_every_one_there_exists():
    text = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    named = set(
        re.findall(r"`((?:lvis_v1|lvis_v0\.5|coco|coco_lt|parts|realtail)/[\w./]*\w)`", text)
    )
    assert named == {name for name in recipes() if "/" in name}


def total_steps(name):
    lengths = [stage.cfg.SOLVER.MAX_ITER for stage in stages_of(loaded(name))]
    return "auto" if "auto" in lengths else f"{sum(lengths):,}"


def tree():
    """Each recipe under the one that it starts from, with its steps and the parts that it adds."""
    children = defaultdict(list)
    for name in RECIPES:
        children[next((base for base in bases_of(name) if base in RECIPES), None)].append(name)

    def lines(parent, depth):
        for name in children[parent]:
            added = [base.removeprefix("parts/") for base in bases_of(name) if base != parent]
            yield f"{'  ' * depth + name:<62}{total_steps(name):>8}  {', '.join(added)}".rstrip()
            yield from lines(name, depth + 1)

    return "\n".join([f"{'Recipe':<62}{'Steps':>8}  Adds", *lines(None, 0)])


def readme_with_current_tree():
    return re.sub(r"(?s)```text\n.*?```", f"```text\n{tree()}\n```", README.read_text())


def test_the_readmes_tree_is_current():
    assert README.read_text() == readme_with_current_tree(), (
        "configs/README.md says how to update it"
    )
    assert all(name in README.read_text().split() for name in RECIPES)


if __name__ == "__main__":
    README.write_text(readme_with_current_tree())
