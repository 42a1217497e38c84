"""The frames of the videos among samples: all of them in turn, or some as files."""

import itertools
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from arm_plugin.data.bands import MAX_PIXELS, as_image
from arm_plugin.data.collection import Moment, Sample
from arm_plugin.data.images import UnreadableImage
from arm_plugin.data.video import is_video, read_frames
from arm_plugin.errors import UsageError


def frame_by_frame(
    samples: Iterable[Sample], skipped: dict[str, str] | None, limit: int | None = None
) -> Iterator[Sample]:
    """At most `limit` of each clip. Damage goes into `skipped`, and without that is an error."""
    for sample in samples:
        if not is_video(sample.source):
            if not (limit and sample.moment and sample.moment.frame >= limit):
                yield sample
            continue
        frames = itertools.islice(read_frames(str(sample.source), MAX_PIXELS), limit)
        try:
            for index, (time, image) in enumerate(frames):
                yield Sample(sample.name, image, moment=Moment(sample.name, index, time))
        except UnreadableImage as error:
            if skipped is None:
                raise UsageError(str(error)) from error
            skipped[sample.name] = str(error)


class _Folder:
    """It lasts as long as a sample holds it: a report reads its images again for the page."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="arm-plugin-frames-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def stills(
    samples: Sequence[Sample], most: int, skipped: dict[str, str], limit: int | None = None
) -> list[Sample]:
    """The images, and about `most` frames at even distances. A video's go into temporary files."""
    if not (clips := [sample for sample in samples if sample.clip]):
        return list(samples)
    count = sum(1 for _ in frame_by_frame(clips, skipped, limit))
    found, folder = [sample for sample in samples if not sample.clip], _Folder()
    every = max(-(-count // most), 1)
    for frame in itertools.islice(frame_by_frame(clips, skipped, limit), every // 2, None, every):
        if frame.moment and is_video(frame.name):
            file, name = (
                folder.path / f"{len(found)}.png",
                f"{frame.name}, frame {frame.moment.frame}",
            )
            as_image(frame.open()).save(file, compress_level=1)
            frame = replace(frame, name=name, source=str(file), holder=folder)
        found.append(frame)
    return found
