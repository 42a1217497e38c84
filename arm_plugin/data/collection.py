"""Whatever a user points an audit at, as a list of samples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from arm_plugin.data.coco import find_files, read_coco
from arm_plugin.data.images import SUFFIXES, UnreadableImage, find_images, open_image
from arm_plugin.data.label_lists import read_label_list
from arm_plugin.data.labelled import splits_folder
from arm_plugin.data.views import Picture
from arm_plugin.errors import UsageError

MAX_PIXELS = 80_000_000
_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    source: str | Picture
    folders: tuple[str, ...] = ()  # between the root and the file; one may name the class
    coco_id: int | None = None

    def open(self) -> Picture:
        if not isinstance(self.source, Tensor):
            return open_image(self.source, MAX_PIXELS)
        pixels = self.source.detach().cpu()
        return pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()


@dataclass
class Collection:
    description: str
    samples: list[Sample]
    coco: dict[str, Any] | None = field(default=None, repr=False)
    skipped: dict[str, str] = field(default_factory=dict)  # each name, and why
    notes: list[str] = field(default_factory=list)
    annotations: Path | None = None  # the file of boxes or labels

    def files(self) -> Iterator[str | Path]:
        if self.annotations:
            yield self.annotations
        yield from (sample.source for sample in self.samples if isinstance(sample.source, str))


def collect(images: Any) -> Collection:
    if images is None:
        import skimage

        folder = Path(skimage.__file__).parent / "data"
        samples = [Sample(name, str(folder / name)) for name in _PHOTOGRAPHS]
        return Collection("scikit-image's sample photographs", samples)
    if isinstance(images, str | Path) and images != "":
        return _from_path(Path(images).expanduser())
    if isinstance(images, Image.Image) or (isinstance(images, Tensor) and images.dim() == 3):
        images = [images]
    if not isinstance(images, Tensor | Sequence) or len(images) == 0:
        raise UsageError("images must be a path, a tensor, or a list of paths, images or tensors.")
    return Collection("images in memory", [_in_memory(i, each) for i, each in enumerate(images)])


def subset(samples: list[Sample], limit: int | None, seed: int) -> list[Sample]:
    """A random choice, because the first files would all be of the first classes."""
    if limit is None or limit >= len(samples):
        return samples
    return [
        samples[i] for i in sorted(np.random.default_rng(seed).permutation(len(samples))[:limit])
    ]


def readable(
    samples: Iterable[Sample], skipped: dict[str, str]
) -> Iterator[tuple[Sample, Picture]]:
    """Open one sample after another, and note in `skipped` why any cannot be."""
    for sample in samples:
        try:
            yield sample, sample.open()
        except UnreadableImage as error:
            skipped[sample.name] = str(error)


def in_folder(root: Path) -> list[Sample]:
    places = {file: Path(file).relative_to(root) for file in find_images(root)}
    return [Sample(place.as_posix(), file, place.parts[:-1]) for file, place in places.items()]


def _in_memory(index: int, image: Any) -> Sample:
    if isinstance(image, str | Path):
        return Sample(str(image), str(image))
    if isinstance(image, Tensor):
        usable = image.is_floating_point() or image.dtype == torch.uint8
        if image.dim() != 3 or len(image) > 4 or not usable or image.numel() == 0:
            raise UsageError(
                f"Image {index} is {tuple(image.shape)} of {image.dtype}. "
                "It must be (channels, height, width), of floats or uint8."
            )
    elif not isinstance(image, Image.Image):
        raise UsageError(f"Image {index} is a {type(image).__name__}, not a tensor, image or path.")
    return Sample(f"image {index}", image)


def _from_path(path: Path) -> Collection:
    if not path.exists():
        raise UsageError(f"There is no file or folder {path}.")
    if path.is_file():
        if path.suffix.lower() == ".json":
            return _from_coco(path)
        return Collection(str(path), [Sample(path.name, str(path))])
    coco = [
        *sorted(path.glob("annotations/instances_val*.json")),
        path.resolve().parent / f"annotations/instances_{path.resolve().name}.json",
    ]
    if coco[0].is_file():
        return _from_coco(coco[0])
    # ADE20K's label maps are image files too.
    for layout in (path, path / "ADEChallengeData2016"):
        if (layout / "images/validation").is_dir() and (layout / "annotations").is_dir():
            path = layout / "images/validation"
    for folder in (splits_folder(path, "val") / "val", path):
        if folder.is_dir() and (listed := read_label_list(folder)):
            classes = {file: (name,) for file, name in listed.names.items()}
            samples = [
                replace(sample, folders=classes.get(str(sample.source), ()))
                for sample in in_folder(folder)
            ]
            return Collection(str(folder), samples, notes=listed.notes, annotations=listed.source)
    if not (samples := in_folder(path)):
        raise UsageError(f"{path} holds no image: no file ends in {', '.join(SUFFIXES)}.")
    return Collection(str(path), samples)


def _from_coco(path: Path) -> Collection:
    content, notes = read_coco(path)
    names = [image["file_name"] for image in content["images"]]
    folder, files = find_files(path, names)
    samples, skipped = [], {}
    for image, name, file in zip(content["images"], names, files, strict=True):
        if file is None:
            skipped[name] = f"{folder / name} is annotated but absent."
        else:
            samples.append(Sample(name, str(file), coco_id=image["id"]))
    return Collection(str(path), samples, content, skipped, notes, path)
