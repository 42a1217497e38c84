"""A result as a line of text, as rows of a table, and as JSON."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from arm_plugin.inference.results import Boxes, Label, Result

FORMAT = 1
_IN_A_LINE = 5


def heading(task: str) -> list[str]:
    box = ["left", "top", "right", "bottom"] if task == "detection" else []
    return ["file", "index", "label", "score", *box]


def _entries(result: Result) -> list[tuple[int, str, float]]:
    """A label map's score is the share of the picture that its class covers."""
    if isinstance(result, Label):
        return [(result.index, result.label, result.score)]
    if isinstance(result, Boxes):
        return list(zip(result.labels.tolist(), result.names, result.scores.tolist(), strict=True))
    return result.shares()


def line(result: Result) -> str:
    entries = _entries(result)
    shown = [f"{label} {score:.1%}" for _, label, score in entries[:_IN_A_LINE]]
    shown += [f"and {len(entries) - _IN_A_LINE} more"] * (len(entries) > _IN_A_LINE)
    return f"{result.file}: {', '.join(shown) or 'nothing found'}"


def rows(result: Result) -> list[list[object]]:
    """One for each box, and else one for the image."""
    table: list[list[object]] = [
        [result.file, i, name, _number(s)] for i, name, s in _entries(result)
    ]
    if not isinstance(result, Boxes):
        return table[:1]
    return [
        [*row, *map(_number, box)] for row, box in zip(table, result.boxes.tolist(), strict=True)
    ]


def as_json(result: Result) -> dict[str, Any]:
    if isinstance(result, Label):
        probabilities = list(map(_number, result.probabilities.tolist()))
        top = [_named(*each) for each in result.top()]
        return dict(
            file=result.file, **_named(*_entries(result)[0]), top=top, probabilities=probabilities
        )
    entries = [_named(*each) for each in _entries(result)]
    if not isinstance(result, Boxes):
        return dict(file=result.file, classes=entries, labels=_runs(result.labels))
    for index, entry in enumerate(entries):
        entry["box"] = list(map(_number, result.boxes[index].tolist()))
        if result.masks is not None:
            runs = _runs(result.masks[index])
            entry["mask"] = dict(size=runs["size"], counts=[0] * runs["values"][0] + runs["counts"])
    return dict(file=result.file, boxes=entries)


def _named(index: int, label: str, score: float) -> dict[str, Any]:
    return dict(index=index, label=label, score=_number(score))


def _number(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _runs(values: Tensor) -> dict[str, Any]:
    """Run lengths, column by column as COCO counts them."""
    flat = values.numpy().ravel("F")
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    counts = np.diff(np.r_[starts, len(flat)])
    return dict(size=list(values.shape), values=flat[starts].tolist(), counts=counts.tolist())
