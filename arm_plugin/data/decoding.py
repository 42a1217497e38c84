"""From a file or an array to upright pixels, with all of their bands and all of their bits."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

Source = str | Path | Image.Image | np.ndarray
MOST_BANDS = 512
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)  # TIFF's photometric interpretations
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


class Raster(NamedTuple):
    values: np.ndarray  # (H, W, bands)
    bits: int | None = None  # where the file declares fewer than its type has
    has_alpha: bool = False  # as the last band
    is_inverted: bool = False


def decode(source: Source, max_pixels: float) -> Image.Image | Raster:
    """A Pillow image where that loses nothing."""
    if isinstance(source, Image.Image):
        return _from_pillow(source, max_pixels)
    if isinstance(source, np.ndarray):
        return Raster(bands_last(source))
    with Path(source).open("rb") as file:
        start = file.read(32)
    if start.startswith(b"\x93NUMPY"):
        values = bands_last(np.load(source, mmap_mode="r"))
        check_size(values.shape[1], values.shape[0], max_pixels)
        return Raster(np.array(values))
    if start.startswith(_TIFF_STARTS) and (raster := _from_tiff(source, max_pixels)):
        return raster
    if start[4:8] == b"ftyp":
        import pi_heif

        pi_heif.register_heif_opener()
    with Image.open(source) as image:
        # Pillow keeps 16 bits of a grey PNG only. Byte 24 is the depth, and 25 the colour type.
        if image.format == "PNG" and start[24] == 16 and start[25]:
            import imagecodecs

            check_size(*image.size, max_pixels)
            values = turned(imagecodecs.png_decode(Path(source).read_bytes()), orientation(image))
            return Raster(values, has_alpha=values.shape[2] in (2, 4))
        return _from_pillow(image, max_pixels)


def orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def bands_last(values: np.ndarray) -> np.ndarray:
    """(H, W, bands). Of an array's first and last axis, the shorter holds the bands."""
    if values.ndim == 3 and values.shape[0] < values.shape[2] > 4:
        values = np.moveaxis(values, 0, 2)
    if values.ndim not in (2, 3) or values.size == 0 or values.dtype.kind not in "buif":
        raise ValueError(
            f"{values.shape} of {values.dtype} is not (height, width, bands) of numbers"
        )
    return np.atleast_3d(values)


def check_size(width: int, height: int, max_pixels: float, bands: int = 1) -> None:
    """From the header, before any decoding."""
    if width * height > max_pixels:
        raise ValueError(f"{width}×{height} is over {max_pixels:,} pixels")
    if bands > MOST_BANDS or width * height * bands > 4 * max_pixels:
        raise ValueError(f"{bands} bands of {width}×{height} are too many to hold at once")


def _from_pillow(file: Image.Image, max_pixels: float) -> Image.Image | Raster:
    check_size(*file.size, max_pixels)
    file.load()  # which turns a TIFF by itself
    turn = _TO_UPRIGHT.get(orientation(file))
    image = file.copy() if turn is None else file.transpose(turn)
    if image.mode.startswith(("I", "F")):
        return Raster(np.atleast_3d(np.asarray(image)))
    return image


def turned(values: np.ndarray, turn: int) -> np.ndarray:
    """Upright, for an EXIF orientation."""
    values = values.swapaxes(0, 1) if turn in (5, 6, 7, 8) else values
    return values[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]


def _from_tiff(path: str | Path, max_pixels: float) -> Raster | None:
    """None for what Pillow reads rightly: palettes, CMYK, and plain pictures of up to 8 bits."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        series: Any = file.series[0]
        page = series.keyframe
        # Pages are bands only where the file calls them channels, or holds a bare array.
        is_stack = len(series.shape) == 3 and series.axes[0] in "CQ" and "S" not in series.axes
        is_plain = page.bitspersample <= 8 and page.samplesperpixel in (1, 3) and not is_stack
        is_plain &= page.dtype.kind != "i" and (
            page.photometric == _RGB or page.samplesperpixel == 1
        )
        if is_plain or page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
            return None
        if is_stack:
            bands, height, width = sorted(series.shape)
            check_size(width, height, max_pixels, bands)
            values = bands_last(series.asarray())
        else:
            check_size(page.imagewidth, page.imagelength, max_pixels, page.samplesperpixel)
            values = page.asarray()
            values = np.moveaxis(values, 0, 2) if page.axes[0] == "S" else np.atleast_3d(values)
        values = turned(values, page.tags.valueof("Orientation", 1))
        has_alpha = values.shape[2] in (2, 4) and _has_alpha(page, values[..., -1])
        return Raster(values, page.bitspersample, has_alpha, page.photometric == _WHITE_IS_ZERO)


def _has_alpha(page: Any, last: np.ndarray) -> bool:
    """Writers mark any fourth band as alpha by default. Real alpha is mostly clear or opaque."""
    is_extreme = (last == last.min()) | (last == last.max())
    return any(page.extrasamples[-1:]) and is_extreme.mean() > 0.5
