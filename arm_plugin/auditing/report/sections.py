"""The parts of a report on video and on tiles, in words and table cells."""

from typing import Any, NamedTuple

from arm_plugin.auditing.report.text import UNITS, Row, cell

_VIDEO_ROWS = dict(
    flips=("Flips between frames", "{:.1%}"),
    blips=("Blips", "{:,}"),
    boxes=("Boxes in a frame", "{:.1f}"),
    blinks=("Blinks", "{:,}"),
    jitter=("Jitter", "{:.2f} px"),
    changes=("Changed pixels", "{:.2%}"),
    agreement=("Agreement with the centred average", "{:.1%}"),
    delay=("Delay, frames", "{}"),
    trailing=("Trailing, frames", "{:.2f}"),
    cut_delay=("Longest delay at a cut, frames", "{}"),
)
_VIDEO_WORDS = dict(
    classification="A blip is a label that lasts under five frames.",
    detection="A blink is a box that comes or goes for under five frames. Jitter is how far its "
    "edges lie from midway between the frames before and after.",
    segmentation="Pixels are followed from frame to frame by optical flow.",
)
_TILE_ROWS = dict(
    overlap="Neighbours differ in their overlap",
    own="Your tiling differs from one piece",
    tiled="Tiled differs from one piece",
)


class Section(NamedTuple):
    key: str
    title: str
    columns: list[str]
    rows: list[Row]
    sentences: list[str]


def sections(data: dict[str, Any]) -> list[Section]:
    return [make(data) for key, make in dict(video=_video, tiles=_tiles).items() if key in data]


def _video(data: dict[str, Any]) -> Section:
    clips, models = data["video"]["clips"], data["video"]["models"]
    rows = [
        Row(title, [("–" if m[key] is None else form.format(m[key]), "") for m in models])
        for key, (title, form) in _VIDEO_ROWS.items()
        if key in models[0]
    ]
    frames, cuts = sum(clip["frames"] for clip in clips), sum(len(clip["cuts"]) for clip in clips)
    title = f"From frame to frame (frames: {frames:,}; clips: {len(clips)}; cuts: {cuts})"
    sentences = [
        _VIDEO_WORDS[data["task"]],
        "A frozen answer never flickers, so also read the agreement and the delay.",
    ]
    sentences += [
        f"{model['name']} is at its worst in {moment_in_words(**model['worst'][0])}."
        for model in models
        if model.get("worst")
    ]
    return Section("video", title, [model["name"] for model in models], rows, sentences)


def moment_in_words(clip: str, frame: int, time: float | None) -> str:
    return f"{clip}, from frame {frame}" + ("" if time is None else f" ({time:.2f} s)")


def _tiles(data: dict[str, Any]) -> Section:
    tile, step, models = (data["tiles"][key] for key in ("tile", "step", "models"))
    rows = [Row(title, [cell(m[key], "%") for m in models]) for key, title in _TILE_ROWS.items()]
    sentences = [f"Shares of the {UNITS[data['task']]}, on 2×2 tiles at the centre of each image."]
    for model in models:
        stride, reach = model["stride"], model["reach"]
        grid = f"which your step misses. Try {step // stride * stride or stride}"
        sentences.append(
            f"{model['name']} repeats itself every {stride} px, "
            f"{grid if step % stride else 'which divides your step'}. "
            + (
                "Its reach does not fit into a tile, or cannot be measured."
                if reach is None
                else f"A tile's outer {reach} px feel its border."
            )
        )
    title = f"Seams between tiles of {tile} px, {step} px apart"
    return Section("tiles", title, [model["name"] for model in models], rows, sentences)
