"""Image files as people keep them."""

import math
import os
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from arm_plugin.data.class_names import composed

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
# By EXIF orientation. Pillow's exif_transpose writes all tags again, and fails on a malformed one.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(OSError):
    """A file that has an image's name and cannot be decoded."""


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def is_image(name: str) -> bool:
    return is_visible(name) and name.lower().endswith(SUFFIXES)


def subfolders(folder: Path) -> dict[str, Path]:
    found = {composed(path.name): path for path in folder.iterdir() if path.is_dir()}
    return {name: found[name] for name in sorted(filter(is_visible, found))}


def find_images(folder: Path) -> list[str]:
    """Every image below `folder`, in an order that does not depend on the file system."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        # A link to a folder above would repeat the same files without end.
        folders[:] = [
            n for n in folders if is_visible(n) and not here.is_relative_to((here / n).resolve())
        ]
        found += [f"{parent}{os.sep}{name}" for name in filter(is_image, files)]
    return sorted(found)


def open_image(source: str | Path | Image.Image, max_pixels: float = math.inf) -> Image.Image:
    """An upright, 8-bit RGB image, on white where it is transparent."""
    try:
        if isinstance(source, Image.Image):
            return _as_rgb(source, max_pixels)
        with Image.open(source) as file:
            return _as_rgb(file, max_pixels)
    except Exception as error:  # each decoder and tag parser has error types of its own
        name = getattr(source, "filename", source)
        raise UnreadableImage(f"{name} cannot be read: {error}") from error


def _as_rgb(file: Image.Image, max_pixels: float) -> Image.Image:
    if file.width * file.height > max_pixels:  # known from the header, before any decoding
        raise ValueError(f"{file.width}×{file.height} is over {max_pixels:,} pixels")
    if file.mode == "F" or (file.mode, file.format) == ("I", "TIFF"):
        raise ValueError("32-bit samples have no fixed range; save it with 8 or 16 bits")
    file.load()  # which turns a TIFF by itself
    turn = _TO_UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    image = file if turn is None else file.transpose(turn)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode.endswith("A") or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # the orientation must not be applied again
    return image
