"""CIFAR-10: the official Python or binary batches, or class folders."""

import codecs
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from arm_plugin.data.labelled import MOVE_ROOT, LabelledImages, read_class_folders
from arm_plugin.errors import UsageError

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
URL = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"


class _ArrayUnpickler(pickle.Unpickler):
    """The Python batches are pickles, which must not run anything but numpy's constructors."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return codecs.encode
        constructors = ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")
        if module.partition(".")[0] == "numpy" and name in constructors:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def read_cifar10(root: Path, train: bool, classes: Sequence[str] | None = None) -> LabelledImages:
    """`classes` give class folders their labels. The official batches have their own."""
    names = [f"data_batch_{number}" for number in range(1, 6)] if train else ["test_batch"]
    for folder in (root, root / "cifar-10-batches-py", root / "cifar-10-batches-bin"):
        for suffix in ("", ".bin"):
            if (folder / f"{names[0]}{suffix}").is_file():
                batches = [_read_batch(folder / f"{name}{suffix}") for name in names]
                pixels, labels = map(np.concatenate, zip(*batches, strict=True))
                return LabelledImages(pixels.transpose(0, 2, 3, 1).copy(), labels, CLASSES)
    split = "train" if train else "test"
    if not (root / split).is_dir():
        raise UsageError(
            f"{root} holds no CIFAR-10: neither cifar-10-batches-py/, cifar-10-batches-bin/ nor "
            f"{split}/<class>/. Unpack {URL} there. {MOVE_ROOT}"
        )
    return read_class_folders(root, split, classes=classes)


def _read_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
            pixels, labels = records[:, 1:], records[:, 0]
        else:
            with path.open("rb") as file:
                batch = _ArrayUnpickler(file, encoding="latin1").load()
            # Batches that were saved again under Python 3 have bytes for keys.
            batch = {os.fsdecode(key): value for key, value in batch.items()}
            pixels, labels = batch["data"], batch["labels"]
        return pixels.reshape(len(labels), 3, 32, 32), np.asarray(labels, np.int64)
    except (OSError, EOFError, KeyError, ValueError, pickle.UnpicklingError) as error:
        raise UsageError(f"{path} is not a whole CIFAR-10 batch: {error}") from error
