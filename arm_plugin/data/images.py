"""Image files as people keep them."""

import math
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".webp",
    ".avif",
    ".heic",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".gif",
)


class UnreadableImage(OSError):
    """A file that has an image's name and cannot be decoded."""


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def find_images(folder: Path) -> list[str]:
    """Every image below `folder`, in an order that does not depend on the file system."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        # A link to a folder above would repeat the same files without end.
        folders[:] = [
            n for n in folders if is_visible(n) and not here.is_relative_to((here / n).resolve())
        ]
        images = (name for name in files if is_visible(name) and name.lower().endswith(SUFFIXES))
        found += [f"{parent}{os.sep}{name}" for name in images]
    return sorted(found)


def open_image(source: str | Path | Image.Image, max_pixels: float = math.inf) -> Image.Image:
    """An upright, 8-bit RGB image, on white where it is transparent."""
    try:
        if isinstance(source, Image.Image):
            return _as_rgb(source, max_pixels)
        with Image.open(source) as file:
            return _as_rgb(file, max_pixels)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = getattr(source, "filename", source)
        raise UnreadableImage(f"{name} cannot be read: {error}") from error


def _as_rgb(file: Image.Image, max_pixels: float) -> Image.Image:
    if file.width * file.height > max_pixels:  # known from the header, before any decoding
        raise ValueError(f"{file.width}×{file.height} is over {max_pixels:,} pixels")
    if file.mode == "F" or (file.mode, file.format) == ("I", "TIFF"):
        raise ValueError("32-bit samples have no fixed range; save it with 8 or 16 bits")
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode.endswith("A") or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
