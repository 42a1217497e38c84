"""Shifted views of an evaluation image."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from arm_plugin.errors import check_integer
from arm_plugin.ops.gather import roll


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
