"""One picture at a model's scale, and its views. A shift moves the content down and right."""

import copy
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from arm_plugin.errors import check_integer
from arm_plugin.ops.gather import roll

Picture = Image.Image | Tensor  # 8-bit RGB, or (C, H, W) floats
KINDS = ("circular", "crop", "subpixel")
SMALL_INPUT = 64  # up to here a crop may leave the picture, as in the APS paper on CIFAR-10
_STRIDE = 32


class Shift(NamedTuple):
    kind: str = "crop"
    rows: float = 0
    columns: float = 0


@dataclass(frozen=True)
class Framing:
    """How a model wants a picture cut. With neither `size` nor `limits`, it is left as it is."""

    size: tuple[int, int] | None = None  # a classifier's input
    crop_pct: float = 1.0
    squash: bool = False
    limits: tuple[int, int] | None = None  # the long and the short side of a whole picture
    enlarge: bool = True
    interpolation: str = "bicubic"

    def layout(self, height: int, width: int, margin: int) -> tuple[list[int], list[int]]:
        """The size of the resized picture, and of the window that the model sees of it."""
        if self.limits is not None:
            scale = min(self.limits[0] / max(height, width), self.limits[1] / min(height, width))
            scale = scale if self.enlarge else min(scale, 1)
            resized = [max(round(side * scale), 1) for side in (height, width)]
            return resized, [max((side - 2 * margin) // _STRIDE, 1) * _STRIDE for side in resized]
        if self.size is None:
            return [height, width], [height, width]
        room = 2 * margin if min(self.size) > SMALL_INPUT else 0
        rows, columns = (max(math.floor(side / self.crop_pct), side + room) for side in self.size)
        if not self.squash:
            rows, columns = (
                max(rows, columns * height // width),
                max(columns, rows * width // height),
            )
        return [rows, columns], list(self.size)


class Scene:
    """Views are (C, H, W) floats, from 0 to 1 for a file, and black outside the picture."""

    def __init__(self, picture: Picture, framing: Framing, margin: int) -> None:
        if isinstance(picture, Tensor):
            self.planes = [Image.fromarray(plane) for plane in picture.numpy()]
        else:
            self.planes = [picture]
        self.margin = margin
        self.filter = Image.Resampling[framing.interpolation.upper()]
        width, height = self.planes[0].size
        self.resized, self.window = framing.layout(height, width, margin)
        self.scale = (self.resized[0] / height, self.resized[1] / width)
        self.origin = [round((a - b) / 2) for a, b in zip(self.resized, self.window, strict=True)]
        self.canvas = self._region(-margin, -margin, 2 * margin)

    def view(self, shift: Shift) -> Tensor:
        if shift.kind == "subpixel":
            return self._region(-shift.rows, -shift.columns, 0)
        rows, columns = int(shift.rows), int(shift.columns)
        if shift.kind == "circular":
            return self.view(Shift()).roll((rows, columns), (1, 2))
        top, left = self.margin - rows, self.margin - columns
        return self.canvas[:, top : top + self.window[0], left : left + self.window[1]]

    def flipped(self) -> "Scene":
        """Upside down, for whole-pixel shifts."""
        other = copy.copy(self)
        other.canvas = self.canvas.flip(1)
        return other

    def erased(self, share: float, place: tuple[float, float]) -> "Scene":
        """With a black square of `share` of the window's side, for whole-pixel shifts."""
        side = max(round(share * min(self.window)), 1)
        top, left = (
            self.margin + int(at * (length - side + 1))
            for at, length in zip(place, self.window, strict=True)
        )
        other = copy.copy(self)
        other.canvas = self.canvas.clone()
        other.canvas[:, top : top + side, left : left + side] = 0
        return other

    def pasted(self, reach: int) -> list[Tensor]:
        """The whole picture on one black canvas, at every offset in [0, reach]², row by row."""
        whole = self._resample([0, 0], self.resized)
        below, beside = (reach + -(side + reach) % _STRIDE for side in self.resized)
        offsets = [divmod(index, reach + 1) for index in range((reach + 1) ** 2)]
        return [F.pad(whole, [left, beside - left, top, below - top]) for top, left in offsets]

    def _region(self, down: float, right: float, extra: int) -> Tensor:
        """The window, moved and enlarged. Only that part is resampled, however long a panorama."""
        start, size = [], []
        padding: list[int] = []
        for axis, move in enumerate((down, right)):
            first, length = self.origin[axis] + move, self.window[axis] + extra
            before = max(math.ceil(-first - 0.5), 0)
            after = max(math.ceil(first + length - self.resized[axis] - 0.5), 0)
            if before + after >= length:
                return torch.zeros_like(self.view(Shift()))
            start.append(first + before)
            size.append(length - before - after)
            padding = [before, after, *padding]
        return F.pad(self._resample(start, size), padding)

    def _resample(self, start: list[float], size: list[int]) -> Tensor:
        top, left = (first / scale for first, scale in zip(start, self.scale, strict=True))
        bottom, right = top + size[0] / self.scale[0], left + size[1] / self.scale[1]
        planes, (width, height) = self.planes, self.planes[0].size
        # Pillow takes no box that leaves the file, as one half a pixel further out does.
        overhang = max(-top, -left, bottom - height, right - width)
        rim = math.ceil(overhang) if overhang > 1e-6 else 0
        if rim:
            widths = [(rim, rim), (rim, rim), (0, 0)]
            planes = [
                Image.fromarray(np.pad(a, widths[: a.ndim], "edge"))
                for a in map(np.asarray, planes)
            ]
        right, bottom = min(right, width + rim), min(bottom, height + rim)
        box = (max(left + rim, 0), max(top + rim, 0), right + rim, bottom + rim)
        arrays = (np.array(plane.resize((size[1], size[0]), self.filter, box)) for plane in planes)
        if planes[0].mode == "F":
            return torch.from_numpy(np.stack(list(arrays)))
        return torch.from_numpy(next(arrays)).permute(2, 0, 1) / 255


def draw_shift(limit: int, random: np.random.Generator) -> tuple[int, int]:
    """Rows and columns within ±limit. Never (0, 0), on which every model is consistent."""
    side = 2 * limit + 1
    row, column = divmod((side * side // 2 + int(random.integers(1, side * side))) % side**2, side)
    return row - limit, column - limit


class ShiftedViews:
    """timm's evaluation view, the same view rolled, and a crop beside it.

    The crop comes from the same resized image, and is black where it leaves that. Shifts depend on
    the image's index alone, so all models, batch sizes and rank counts see the same views. Without
    limits there is the evaluation view alone.
    """

    def __init__(
        self,
        transform: dict[str, Any],
        circular_shift: int | None = None,
        crop_shift: int | None = None,
    ) -> None:
        self.circular_shift, self.crop_shift = circular_shift, crop_shift
        if (circular_shift, crop_shift) != (None, None):
            check_integer("circular_shift", circular_shift or 0, 1)
            check_integer("crop_shift", crop_shift or 0, 1)
        self.resize, self.centre, *_, normalise = create_transform(**transform).transforms
        self.height, self.width = self.centre.size
        self.statistics = torch.stack(torch.broadcast_tensors(normalise.mean, normalise.std))

    def __call__(self, image: Image.Image, index: int) -> dict[str, Tensor]:
        batch = {name: value[None] for name, value in self.packed(image, index).items()}
        return {name: view[0] for name, view in unpack_views(**batch).items()}

    def packed(self, image: Image.Image, index: int) -> dict[str, Tensor]:
        """What `unpack_views` needs. As bytes, it is half the size of one view in float32."""
        resized = self.resize(image)
        if not (self.circular_shift and self.crop_shift):
            return {"inputs": pil_to_tensor(self.centre(resized)), "statistics": self.statistics}
        random = np.random.default_rng(index)
        return {
            "inputs": self._crop(resized, (0, 0)),
            "statistics": self.statistics,
            "shift": torch.tensor(draw_shift(self.circular_shift, random)),
            "crop": self._crop(resized, draw_shift(self.crop_shift, random)),
        }

    def _crop(self, image: Image.Image, shift: tuple[int, int]) -> Tensor:
        top = round((image.height - self.height) / 2) + shift[0]
        left = round((image.width - self.width) / 2) + shift[1]
        return pil_to_tensor(image.crop((left, top, left + self.width, top + self.height)))


def unpack_views(
    inputs: Tensor, statistics: Tensor, shift: Tensor | None = None, crop: Tensor | None = None
) -> dict[str, Tensor]:
    """The normalised views of a batch from `ShiftedViews.packed`, on the device that it is on."""
    mean, deviation = statistics.float()[..., None, None].unbind(1)
    views = {"inputs": (inputs / 255 - mean) / deviation}
    if shift is not None and crop is not None:
        views |= {"circular": roll(views["inputs"], shift), "crop": (crop / 255 - mean) / deviation}
    return views
