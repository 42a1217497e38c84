"""Writes the drawn answers: a picture for each image, and a video for each clip."""

import io
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from arm_plugin.data.collection import Sample
from arm_plugin.data.video import USUAL_RATE
from arm_plugin.errors import UsageError
from arm_plugin.files import check_outputs, is_same_file, write_whole, writing
from arm_plugin.inference.drawing import draw
from arm_plugin.inference.streaming import Answered

_TICKS = 90_000  # in a second


def drawing_files(samples: list[Sample], folder: str | Path, others: Any = ()) -> dict[str, Path]:
    """By each image or clip, in the same subfolders. None may replace an input or `others`."""
    suffixes = {each.clip or each.name: ".mp4" if each.clip else ".png" for each in samples}
    paths = {name: Path(os.path.normpath(Path(name).absolute())) for name in suffixes}
    root, folder = Path(os.path.commonpath([p.parent for p in paths.values()])), Path(folder)
    if any(is_same_file(folder, parent) for parent in {root, *(p.parent for p in paths.values())}):
        raise UsageError(f"--show-dir {folder} holds the images. Name another folder.")
    stems = Counter(str(path.with_suffix("")).lower() for path in paths.values())
    files = {}
    for name, path in paths.items():
        is_alone = stems[str(path.with_suffix("")).lower()] == 1
        files[name] = folder / path.relative_to(root).with_suffix(
            path.suffix * (not is_alone) + suffixes[name]
        )
    kept = {os.path.realpath(each) for each in (*paths.values(), *filter(None, others))}
    for file in files.values():
        if os.path.realpath(file) in kept:
            raise UsageError(f"--show-dir would overwrite {file}. Name another folder.")
    check_outputs({"--show-dir": next(iter(files.values()))}, ())
    return files


@contextmanager
def drawing(first: Answered, files: dict[str, Path]) -> Iterator[Callable[[Answered], None]]:
    """For the clip that starts with `first`, or for the still images that do."""
    if first.moment is None:
        yield lambda each: _write_picture(each, files[each.result.file])
        return
    import av

    with ExitStack() as stack:
        file = stack.enter_context(writing(files[first.moment.clip]))
        film = _Film(stack.enter_context(av.open(file, "w", format="mp4")))
        yield lambda each: film.add(draw(each.result, each.picture), each.result.time)
        film.container.mux(film.stream.encode())


def _write_picture(each: Answered, path: Path) -> None:
    draw(each.result, each.picture).save(content := io.BytesIO(), "PNG", compress_level=1)
    write_whole(path, content.getvalue())


class _Film:
    def __init__(self, container: Any) -> None:
        self.container, self.tick = container, -1
        self.stream = container.add_stream("h264", USUAL_RATE)
        self.stream.codec_context.time_base = Fraction(1, _TICKS)

    def add(self, image: Image.Image, time: float | None) -> None:
        import av

        if self.tick == -1:  # players want even sides
            self.stream.width, self.stream.height = (side + side % 2 for side in image.size)
        following = 0 if self.tick == -1 else self.tick + _TICKS // USUAL_RATE
        tick = following if time is None else round(time * _TICKS)
        self.tick = tick if tick > self.tick else following
        frame = av.VideoFrame.from_image(image)
        frame.pts, frame.time_base = self.tick, Fraction(1, _TICKS)
        self.container.mux(self.stream.encode(frame))
