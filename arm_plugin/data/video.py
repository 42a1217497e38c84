"""Video files, one upright frame at a time."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from arm_plugin.data.decoding import check_size
from arm_plugin.data.images import UnreadableImage

_FORMATS = "mp4 m4v mov avi mkv webm mpg mpeg ts mts m2ts wmv flv ogv 3gp mxf y4m mjpeg h264 hevc"
VIDEO_SUFFIXES = tuple(f".{name}" for name in _FORMATS.split())
_NO_NETWORK = dict(protocol_whitelist="none")  # a playlist could name other files and hosts
USUAL_RATE = 25  # frames in a second, where nothing says
_SLACK = 0.25  # seconds by which a file may be shorter than it says


def is_video(source: object) -> bool:
    return isinstance(source, str | Path) and str(source).lower().endswith(VIDEO_SUFFIXES)


def read_frames(path: str, most_pixels: float) -> Generator[tuple[float, Image.Image], None, None]:
    """With seconds since the first. A damaged file gives what it can, and then raises."""
    import av

    faults: list[str] = []
    count = 0
    try:
        with Path(path).open("rb") as file, _opened(file) as container:
            if not (stream := container.streams.best("video")):
                raise ValueError("it holds no picture")
            check_size(stream.width, stream.height, most_pixels)
            frames = _decoded(container, stream, faults)
            for seconds, frame in _timed(frames, stream, container.format.name == "avi"):
                yield seconds, _as_shown(frame, stream.sample_aspect_ratio or 1, most_pixels)
                count += 1
    except (av.FFmpegError, OSError, ValueError) as error:
        faults.append(getattr(error, "strerror", None) or str(error))
    if not count:
        raise UnreadableImage(f"{path} cannot be read: {(*faults, 'it holds no frame')[0]}")
    if faults:
        raise UnreadableImage(f"{path} is damaged, and gave {count:,} frames: {faults[0]}")


def _opened(file: Any) -> Any:
    import av

    return av.open(file, "r", options=_NO_NETWORK, metadata_errors="replace")


def _decoded(container: Any, stream: Any, faults: list[str]) -> Iterator[Any]:
    import av

    reached = 0.0
    for packet in container.demux():  # sound too, which may outlast the picture
        if packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            frames = None
        if frames is None or packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            faults[:] = faults or [f"its data break near {reached:.1f} s"]
        yield from frames or ()
    length, one_frame = (container.duration or 0) / av.time_base, 1 / (stream.average_rate or 1)
    if 0 < reached < length - _SLACK - one_frame:
        faults.append(f"it ends after {reached:.1f} of {length:.1f} s")


def _timed(frames: Iterator[Any], stream: Any, is_avi: bool) -> Iterator[tuple[float, Any]]:
    """AVI stamps frames in the order of decoding, and a bare stream not at all."""
    now: Any = None
    usual = 1 / (stream.guessed_rate or USUAL_RATE)
    for frame in frames:
        ticks = frame.dts if is_avi else frame.pts
        stamp = None if ticks is None else ticks * stream.time_base
        if now is None:
            start = now = stamp or 0
        else:
            now = stamp if stamp is not None and stamp > now else now + usual
        yield round(float(now - start), 6), frame


def _as_shown(frame: Any, pixel_width: Any, most_pixels: float) -> Image.Image:
    width = max(round(frame.width * pixel_width), 1)
    check_size(width, frame.height, most_pixels)
    image = frame.to_image(width=width, height=frame.height)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    # Not frame.rotation, which takes a mirror for a half turn.
    across, turned_down, _, turned_across, down = np.frombuffer(bytes(matrix), np.int32)[
        :5
    ].tolist()
    if abs(turned_down) > abs(across):
        image, across, down = image.transpose(Image.Transpose.TRANSPOSE), turned_across, turned_down
    image = ImageOps.mirror(image) if across < 0 else image
    return ImageOps.flip(image) if down < 0 else image
