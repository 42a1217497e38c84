"""Matches the names of folders to a model's classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from timm.data import ImageNetInfo


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


class ClassNames:
    """A class answers to its name, its index, and as a WordNet id to ImageNet's words for it."""

    def __init__(self, names: Sequence[str]) -> None:
        words = ImageNetInfo().label_descriptions(as_dict=True)
        spelt = [words.get(name, name) for name in map(str, names)]
        self.shown = [
            text.partition(",")[0] if name in words else text
            for name, text in zip(names, spelt, strict=True)
        ]
        holders = defaultdict(set)
        for label, text in enumerate(spelt):
            for alias in (str(label), text, *text.split(",")):
                holders[_plain(alias)].add(label)
        # Words such as "crane" name two classes, and so none.
        self._labels = {alias: min(found) for alias, found in holders.items() if len(found) == 1}
        self._labels |= {_plain(str(name)): label for label, name in enumerate(names)}

    def label(self, folders: Sequence[str]) -> int | None:
        """The class of the first of `folders` that names one. The 10 of "2023/10" names none."""
        for folder in folders:
            if (label := self._labels.get(_plain(folder))) is not None or folder.isdigit():
                return label
        return None
