"""Data sets and samplers for the configs."""

import logging
from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any

from mmengine.dist import get_dist_info
from mmengine.logging import print_log
from mmengine.registry import DATA_SAMPLERS, DATASETS
from PIL import Image
from timm.data import create_transform
from timm.data.distributed_sampler import RepeatAugSampler
from torch.utils.data import Dataset

from arm_plugin.data.cifar import read_cifar10
from arm_plugin.data.digits import read_digits
from arm_plugin.data.images import UnreadableImage
from arm_plugin.data.labelled import LabelledImages, read_class_folders
from arm_plugin.data.views import ShiftedViews
from arm_plugin.errors import UsageError, check_choice

UNREADABLE = -1  # the label of an evaluation image that could not be opened
_MOST_UNREADABLE_IN_A_ROW = 20


class ClassificationDataset(Dataset[dict[str, Any]]):
    """`transform` holds the arguments of timm's `create_transform`.

    With `shifts`, the limits of `ShiftedViews`, this is an evaluation set.
    """

    def __init__(
        self,
        images: LabelledImages,
        transform: dict[str, Any],
        shifts: dict[str, int] | None = None,
    ) -> None:
        self.images = images
        self.metainfo = {"classes": images.classes}
        self.views = ShiftedViews(transform, **shifts) if shifts else None
        self.transform = create_transform(**transform)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.views is not None:
            image = self._open(index)
            label = UNREADABLE if image is None else int(self.images.labels[index])
            return {**self.views(image or Image.new("RGB", (8, 8)), index), "labels": label}
        for step in range(_MOST_UNREADABLE_IN_A_ROW):
            other = (index + step) % len(self)
            if image := self._open(other):
                return {"inputs": self.transform(image), "labels": int(self.images.labels[other])}
        raise UsageError(
            f"{_MOST_UNREADABLE_IN_A_ROW} images in a row are unreadable, "
            f"from {self.images.items[index]} on."
        )

    def _open(self, index: int) -> Image.Image | None:
        try:
            return self.images.image(index)
        except UnreadableImage as error:
            print_log(f"Skipped: {error}", "current", logging.ERROR)  # other ranks log only errors
            return None


@DATASETS.register_module()
class ClassFolders(ClassificationDataset):
    """``data_root/split/<class>/<image>``."""

    def __init__(
        self,
        data_root: str,
        split: str,
        train_split: str = "train",
        classes: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        root = Path(data_root).expanduser()
        super().__init__(read_class_folders(root, split, train_split, classes), **kwargs)


@DATASETS.register_module()
class Cifar10Images(ClassificationDataset):
    """The "val" split is a fixed tenth of the official training set, and "train" is the rest."""

    def __init__(self, data_root: str, split: str, **kwargs: Any) -> None:
        check_choice("split", split, ("train", "val", "test"))
        images = read_cifar10(Path(data_root).expanduser(), train=split != "test")
        if split != "test":
            images = images.hold_out(len(images) // 10)[split == "val"]
        super().__init__(images, **kwargs)


@DATASETS.register_module()
class Digits(ClassificationDataset):
    """1,200 training, 200 validation and 397 test images."""

    def __init__(self, split: str, **kwargs: Any) -> None:
        check_choice("split", split, ("train", "val", "test"))
        rest, test = read_digits().hold_out(397)
        train, val = rest.hold_out(200)
        super().__init__({"train": train, "val": val, "test": test}[split], **kwargs)


@DATA_SAMPLERS.register_module()
class RepeatedAugmentationSampler(RepeatAugSampler):
    """timm's sampler, with the arguments that mmengine passes."""

    def __init__(self, dataset: Sized, num_repeats: int = 3, seed: int | None = None) -> None:
        rank, world_size = get_dist_info()
        super().__init__(dataset, world_size, rank, num_repeats=num_repeats, selected_round=0)
        self.seed = seed or 0

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(self.seed + epoch)  # timm seeds its shuffle with the epoch alone
