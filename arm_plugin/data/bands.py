"""Gives a model the bands that it takes, with values from 0 to 1."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from arm_plugin.data.decoding import MOST_BANDS, Raster
from arm_plugin.errors import UsageError, as_numbers, check_integer

Picture = Image.Image | Tensor  # 8-bit RGB or grey, or (C, H, W) floats
_LUMINANCE = np.array([[0.299], [0.587], [0.114]], np.float32)
MAX_PIXELS = 80_000_000
_SLIVER = 1 / 4  # 14 bits in 16
RANGE_OPTION = "--value-range LOW,HIGH (value_range in Python)"
_GIVE_RANGE = f"Give the range of the data with {RANGE_OPTION}."


class Remark(NamedTuple):
    """On one image. `text` may name the `low` and `high` values of all that it applies to."""

    text: str
    low: float = 0
    high: float = 0


class Remarks:
    """Sums up the remarks on many images, each of which counts once."""

    def __init__(self) -> None:
        self._found: dict[str, dict[str, Remark]] = {}

    def add(self, name: str, remarks: Iterable[Remark]) -> None:
        for remark in remarks:
            self._found.setdefault(remark.text, {})[name] = remark

    def notes(self) -> list[str]:
        notes = []
        for text, images in self._found.items():
            low, high = min(r.low for r in images.values()), max(r.high for r in images.values())
            first, more = next(iter(images)), len(images) - 1
            named = first + f" and {more:,} more" * bool(more)
            notes.append(f"{named}: {text.format(low=f'{low:g}', high=f'{high:g}')}")
        return notes


@dataclass(frozen=True)
class Reading:
    """`bands` count from 0. `value_range` holds the values that become 0 and 1."""

    channels: int = 3
    bands: Sequence[int] | None = None
    value_range: Sequence[float] | None = None
    most_pixels: int = MAX_PIXELS

    def __post_init__(self) -> None:
        check_integer("channels", self.channels, 1, MOST_BANDS)
        if self.bands is not None:
            object.__setattr__(self, "bands", as_numbers("bands", self.bands))
            for band in self.bands:
                check_integer("bands", band, 0, MOST_BANDS - 1)
        if self.value_range is not None:
            ends = as_numbers("value_range", self.value_range)
            if len(ends) != 2 or ends[0] >= ends[1]:
                raise UsageError(f"value_range={ends} must be a low value and then a higher one.")
            object.__setattr__(self, "value_range", ends)

    def picture(self, pixels: Image.Image | Raster) -> tuple[Picture, list[Remark]]:
        if isinstance(pixels, Image.Image):
            is_clear = pixels.mode.endswith("A") or "transparency" in pixels.info
            if self.channels in (1, 3) and self.bands is None and self.value_range is None:
                return _on_white(pixels, is_clear, "RGB" if self.channels == 3 else "L"), []
            is_grey = Image.getmodebase(pixels.mode) == "L"
            mode = ("L" if is_grey else "RGB") + "A" * is_clear
            pixels = Raster(np.atleast_3d(np.asarray(pixels.convert(mode))), has_alpha=is_clear)
        values, alpha, remarks = self._choose_bands(pixels)
        full = _full_scale(pixels)
        scaled = self._scale(values, full, remarks)
        if pixels.is_inverted:
            scaled = 1 - scaled
        if alpha is not None:
            scaled = 1 - (1 - scaled) * (alpha / np.float32(full)).clip(0, 1)
        if scaled.shape[2] != self.channels:
            is_grey = scaled.shape[2] == 1
            scaled = scaled.repeat(self.channels, 2) if is_grey else scaled @ _LUMINANCE
        picture = torch.from_numpy(np.ascontiguousarray(scaled.transpose(2, 0, 1), np.float32))
        # What holds just 8 bits is resized as its 8-bit copy would be.
        is_shallow = self.value_range is None and _holds_eight_bits(values, full)
        if is_shallow and self.channels in (1, 3):
            if values.itemsize == 2 and not (values & 255).any():
                picture = (picture * (65535 / 65280)).clamp(max=1)
            return as_image(picture, "RGB" if self.channels == 3 else "L"), remarks
        return picture, remarks

    def _choose_bands(self, raster: Raster) -> tuple[np.ndarray, np.ndarray | None, list[Remark]]:
        """One band, three for a grey model, or the model's number. Then alpha, and remarks."""
        values, alpha, count = raster.values, None, raster.values.shape[2]
        if self.bands is not None:
            if max(self.bands) >= count:
                raise ValueError(
                    f"it has {count} bands, counted from 0, so no band {max(self.bands)}"
                )
            values = values[..., list(self.bands)]
        elif raster.has_alpha and count != self.channels:
            values, alpha = values[..., :-1], values[..., -1:]
        count = values.shape[2]
        if count in (1, self.channels) or (count, self.channels) == (3, 1):
            return values, alpha, []
        if count < self.channels or self.bands is not None:
            raise ValueError(f"it gives {count} bands, and the model takes {self.channels}")
        text = f"the model gets the first {self.channels} of {count} bands. Choose with --bands."
        return values[..., : self.channels], alpha, [Remark(text)]

    def _scale(self, values: np.ndarray, full: float, remarks: list[Remark]) -> np.ndarray:
        low, high = self.value_range or (0, full)
        finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        least, most = (float(finite.min()), float(finite.max())) if finite.size else (low, low)
        scope = f"the values run from {{low}} to {{high}}, and {low:g} to {high:g} is taken for"
        is_sliver = most - least < _SLIVER * (high - low) and not _holds_eight_bits(values, full)
        if self.value_range is None and (least < low or most > high):
            text = f"{scope} black to white, so the rest is clipped. {_GIVE_RANGE}"
            remarks.append(Remark(text, least, most))
        elif is_sliver or (self.value_range is not None and (most <= low or least >= high)):
            bits = f" ({math.ceil(math.log2(most + 1))} bits)" if 1 < most < full / 4 else ""
            text = f"{scope} black to white. They use a sliver of that{bits}, so the model sees"
            remarks.append(Remark(f"{text} little. {_GIVE_RANGE}", least, most))
        if finite.size < values.size:
            remarks.append(Remark("values that are not finite are taken for black or white."))
        scaled = (values.astype(np.result_type(values.dtype, np.float32)) - low) / (high - low)
        return np.nan_to_num(scaled).clip(0, 1).astype(np.float32, copy=False)


def _full_scale(raster: Raster) -> float:
    """White, where no range is given. Wider integers seldom hold more than 16 bits."""
    kind = raster.values.dtype
    if kind.kind in "bf":
        return 1
    return min(np.iinfo(kind).max, 2 ** (raster.bits or 16) - 1, 2**16 - 1)


def _holds_eight_bits(values: np.ndarray, full: float) -> bool:
    if full != 2**16 - 1:
        return values.itemsize == 1
    lower = values & 255
    return not lower.any() or bool((lower == values >> 8).all())


def _on_white(image: Image.Image, is_clear: bool, mode: str) -> Image.Image:
    if is_clear:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image if image.mode == mode else image.convert(mode)
    image.info = {}  # the orientation must not be applied again
    return image


def as_image(picture: Picture, mode: str = "RGB") -> Image.Image:
    """In 8 bits. Of more than three bands, the first three."""
    if isinstance(picture, Tensor):
        low, high = min(picture.min().item(), 0), max(picture.max().item(), 1)
        rgb = picture[:3] if len(picture) >= 3 else picture[:1].expand(3, -1, -1)
        scaled = ((rgb - low) / (high - low) * 255).round().byte()
        picture = Image.fromarray(scaled.permute(1, 2, 0).numpy())
    return picture if picture.mode == mode else picture.convert(mode)
