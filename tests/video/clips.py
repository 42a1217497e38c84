"""Small videos, and models whose answers are known."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from arm_plugin import load


def texture(seed, height=64, width=96):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def write_video(path, frames, codec="libx264", rate=10, prepare=None, **options):
    av = pytest.importorskip("av")
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate, {"crf": "10"} if codec == "libx264" else {})
        stream.height, stream.width = frames[0].shape[:2]
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = index, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbered(frames):
    """Each frame carries its number in its first pixel."""
    frames = [frame.copy() for frame in frames]
    for index, frame in enumerate(frames):
        frame[0, 0] = index
    return frames


def scripted(answers, size=(64, 96), **options):
    """Gives the answer whose number a frame carries."""

    def model(images):
        places = (255 * images[:, 0, 0, 0]).round().long().clamp(max=len(answers) - 1)
        found = [answers[place] for place in places]
        return found if isinstance(found[0], dict) else torch.stack(found)

    return load(model, size=size, crop_pct=1.0, **options)


def leaning(labels, lead=0.6):
    return [torch.nn.functional.one_hot(torch.tensor(n), 3) * lead + (1 - lead) / 3 for n in labels]


def boxes(rows):
    """From rows of left, top, right, bottom, score and label."""
    rows = torch.tensor(rows, dtype=torch.float32).view(-1, 6)
    return dict(boxes=rows[:, :4], scores=rows[:, 4], labels=rows[:, 5].long())


def colour_of(images):
    return 20 * images.mean((2, 3))
