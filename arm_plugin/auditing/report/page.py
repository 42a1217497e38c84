"""The report as one HTML page, with no script and nothing to fetch."""

import base64
import io
from typing import Any, NamedTuple

import jinja2
from PIL import Image
from torch import Tensor

from arm_plugin.auditing.report import text
from arm_plugin.data.bands import as_image

# Okabe and Ito's, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_SHOWN_SIDE = 480


class Frame(NamedTuple):
    shift: int
    caption: str
    changed: bool
    boxes: list[tuple[list[float], str]]
    overlay: str


class Sweep(NamedTuple):
    """One model on one image."""

    picture: str
    window: list[int]
    margin: int
    frames: list[Frame]
    curves: list[list[tuple[float, float]]]  # confidence along a row: real shifts, circular ones
    grid: list[list[tuple[float, bool]]]  # under every nearby crop, and whether the label changed


class Example(NamedTuple):
    name: str
    sweeps: list[Sweep]


def render_page(data: dict[str, Any], examples: list[Example]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("arm_plugin.auditing.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        data=data,
        findings=text.findings(data),
        columns=text.columns(data),
        rows=text.rows(data),
        examples=examples,
        confidence=text.CONFIDENCE[data["task"]],
        colours=[_COLOURS[index % len(_COLOURS)] for index in range(len(data["models"]))],
    )


def data_url(pixels: Tensor, kind: str) -> str:
    image, content = as_image(pixels), io.BytesIO()
    image.thumbnail((_SHOWN_SIDE,) * 2, Image.Resampling["NEAREST" if kind == "PNG" else "LANCZOS"])
    image.save(content, kind, quality=88)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(content.getvalue()).decode()}"
