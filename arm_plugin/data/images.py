"""Image files as people keep them."""

import math
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

SUFFIXES = tuple(
    [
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
    ]
)


class UnreadableImage(OSError):
    """A file that has an image's name and cannot be decoded."""


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def find_images(folder: Path) -> list[str]:
    """Every image below `folder`, in an order that does not depend on the file system."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = filter(is_visible, folders)
        images = (name for name in files if is_visible(name) and name.lower().endswith(SUFFIXES))
        found += [f"{parent}{os.sep}{name}" for name in images]
    return sorted(found)


def open_image(path: str | Path, max_pixels: float = math.inf) -> Image.Image:
    """An upright, 8-bit RGB image, on white where it is transparent."""
    try:
        with Image.open(path) as file:
            if file.width * file.height > max_pixels:  # known from the header, before any decoding
                raise ValueError(f"{file.width}×{file.height} is over {max_pixels:,} pixels")
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # Pillow would clip 16 bits at 255
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.mode.endswith("A") or "transparency" in image.info:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableImage(f"{path} cannot be read: {error}") from error
