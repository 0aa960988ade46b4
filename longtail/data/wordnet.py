"""ImageNet's folder names as the WordNet synsets that LVIS gives its classes."""

import re
from functools import cache
from importlib.resources import files


def imagenet_synset(name: str) -> str | None:
    """The synset of an ImageNet-21k id, such as "dog.n.01" for "n02084071"."""
    return _synsets().get(name.lower()) if re.fullmatch(r"[nN]\d{8}", name) else None


@cache
def _synsets() -> dict[str, str]:
    """A synset's name is its first word, which timm knows, and which sense of that word it is."""
    from timm.data import ImageNetInfo  # slow to import

    table = files(__package__).joinpath("wordnet_senses.txt").read_text(encoding="utf-8")
    rows = (line.split() for line in table.splitlines() if not line.startswith("#"))
    senses = {identifier: sense for sense, *identifiers in rows for identifier in identifiers}
    info, synsets = ImageNetInfo("imagenet21k"), {}
    for identifier in info.label_names():
        word = info.label_name_to_description(identifier).split(", ")[0]
        synsets[identifier] = f"{word.lower().replace(' ', '_')}.n.{senses.get(identifier, '01')}"
    return synsets
