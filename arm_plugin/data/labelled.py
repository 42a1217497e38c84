"""A set of labelled images, and class folders as one."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from timm.data import ImageNetInfo

from arm_plugin.data.images import UnreadableImage, find_images, is_visible, open_image
from arm_plugin.errors import UsageError

MOVE_ROOT = "Name the data's place with --data-root, or with the DATA_ROOT variable."


@dataclass(frozen=True)
class LabelledImages:
    """`items` are file names or (H, W, 3) bytes. Arrays, unlike lists, stay shared after a fork."""

    items: np.ndarray
    labels: np.ndarray
    classes: list[str]

    def __len__(self) -> int:
        return len(self.labels)

    def image(self, index: int) -> Image.Image:
        item = self.items[index]
        return open_image(str(item)) if isinstance(item, str) else Image.fromarray(item)

    def in_memory(self, side: int) -> "LabelledImages":
        """Decoded once, if all are readable squares of `side` pixels. Otherwise as they are."""
        if self.items.ndim == 4:
            return self
        pixels = np.empty((len(self), side, side, 3), np.uint8)
        for index in range(len(self)):
            try:
                image = self.image(index)
            except UnreadableImage:
                return self
            if image.size != (side, side):
                return self
            pixels[index] = np.asarray(image)
        return LabelledImages(pixels, self.labels, self.classes)

    def hold_out(self, count: int) -> tuple["LabelledImages", "LabelledImages"]:
        """The rest, and `count` images that are the same in every run."""
        if not 0 < count < len(self):
            raise UsageError(f"{len(self)} images are too few to set some aside for validation.")
        order = np.random.RandomState(0).permutation(len(self))  # a stream that numpy keeps fixed
        rest, held = np.sort(order[count:]), np.sort(order[:count])
        return (
            LabelledImages(self.items[rest], self.labels[rest], self.classes),
            LabelledImages(self.items[held], self.labels[held], self.classes),
        )


def read_class_folders(
    root: Path, split: str, train_split: str = "train", classes: Sequence[str] | None = None
) -> LabelledImages:
    """Read ``root/split/<class>/…``.

    A label is the class's place in `classes`. Those default to ImageNet's 1,000 if the folders are
    named by its WordNet ids, and else to the training folders, so a gap never renumbers anything.
    """
    folders = _class_folders(root / split)
    if classes is None:
        named_by = root / (train_split if (root / train_split).is_dir() else split)
        classes = _default_classes(named_by)
    label_of = {composed(name): label for label, name in enumerate(classes)}
    if unknown := sorted(folders.keys() - label_of.keys()):
        raise UsageError(
            f"{root / split} has class folders that are not among the {len(classes)} classes "
            f"of the training set: {', '.join(unknown[:5])}."
        )
    files = {name: find_images(folder) for name, folder in folders.items()}
    items = [file for found in files.values() for file in found]
    if not items:
        raise UsageError(f"The class folders in {root / split} hold no images.")
    labels = np.repeat([label_of[name] for name in files], [len(found) for found in files.values()])
    return LabelledImages(np.array(items), labels, list(classes))


def _default_classes(folder: Path) -> list[str]:
    names = list(_class_folders(folder))
    imagenet = ImageNetInfo().label_names()
    others = sorted(set(names) - set(imagenet))
    if not others:
        return imagenet
    strays = [name for name in others if not re.fullmatch(r"n\d{8}", name)]
    if strays and len(others) < len(names):
        raise UsageError(
            f"{folder} mixes ImageNet's WordNet ids with other folders ({', '.join(strays[:5])}), "
            "which would renumber the labels. Move those away, or list the dataset's `classes`."
        )
    return names


def _class_folders(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}. {MOVE_ROOT}")
    found = {composed(path.name): path for path in folder.iterdir() if path.is_dir()}
    if not any(map(is_visible, found)):
        raise UsageError(f"{folder} has no class folders. Images go in {folder}/<class>/.")
    return {name: found[name] for name in sorted(filter(is_visible, found))}


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed
