"""Shifted views of an evaluation image."""

from typing import Any

import numpy as np
from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms import Compose

from arm_plugin.errors import check_integer


def draw_shift(limit: int, random: np.random.Generator) -> tuple[int, int]:
    """Rows and columns within ±limit. Never (0, 0), on which every model is consistent."""
    side = 2 * limit + 1
    row, column = divmod((side * side // 2 + int(random.integers(1, side * side))) % side**2, side)
    return row - limit, column - limit


class ShiftedViews:
    """timm's evaluation view, the same view rolled, and a crop beside it.

    The crop comes from the same resized image, and is black where it leaves that. Shifts depend on
    the image's index alone, so all models, batch sizes and rank counts see the same views.
    """

    def __init__(self, transform: dict[str, Any], circular_shift: int, crop_shift: int) -> None:
        check_integer("circular_shift", circular_shift, 1)
        check_integer("crop_shift", crop_shift, 1)
        self.circular_shift, self.crop_shift = circular_shift, crop_shift
        self.resize, centre_crop, *finish = create_transform(**transform).transforms
        self.height, self.width = centre_crop.size
        self.finish = Compose(finish)

    def __call__(self, image: Image.Image, index: int) -> dict[str, Tensor]:
        random = np.random.default_rng(index)
        resized = self.resize(image)
        centre = self._crop(resized, (0, 0))
        return {
            "inputs": centre,
            "circular": centre.roll(draw_shift(self.circular_shift, random), (1, 2)),
            "crop": self._crop(resized, draw_shift(self.crop_shift, random)),
        }

    def _crop(self, image: Image.Image, shift: tuple[int, int]) -> Tensor:
        top = round((image.height - self.height) / 2) + shift[0]
        left = round((image.width - self.width) / 2) + shift[1]
        return self.finish(image.crop((left, top, left + self.width, top + self.height)))
