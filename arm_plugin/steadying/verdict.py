"""Whether the copy is steadier than the original, and still gives its answers."""

from typing import Any

import torch

from arm_plugin.auditing import Report
from arm_plugin.auditing.report.text import look_up
from arm_plugin.data.collection import Sample, readable
from arm_plugin.inference import Predictor
from arm_plugin.inference.results import top_class
from arm_plugin.metrics.dense import compare_boxes, same_pixels

# For each task a measure, and the sign of a change for the better. Flips are too rare to go by.
_MEASURES = dict(
    classification=("total_variation", -1),
    detection=("box_jitter", -1),
    segmentation=("consistency", 1),
)
_SHIFTS = dict(crop="crops", subpixel="sub-pixel shifts", circular="circular shifts")
_LEAST_AGREEMENT = 0.75


def agreement(original: Predictor, copy: Predictor, samples: list[Sample]) -> float:
    """The share of labels, pixels or confident boxes that both give. NaN if there are none."""
    shares = []
    for sample, picture in readable(samples, {}, original.preprocessing.reading):
        view = original.view(original.scene(sample, picture))
        first, second = (each.answer([view])[0] for each in (original, copy))
        shares.append(_same(original.task, first, second, list(view.shape[1:])).float().mean())
    return torch.stack(shares).nanmean().item()


def _same(task: str, first: Any, second: Any, size: list[int]) -> torch.Tensor:
    if task == "classification":
        return top_class(first) == top_class(second)
    if task == "segmentation":
        return same_pixels(first, second, (0, 0))
    return compare_boxes(first, second, (0, 0), size, 0.5).jitter.isfinite()


def is_steadier(report: Report, kind: str) -> bool:
    data = report.to_dict()
    measure, sign = _MEASURES[data["task"]]
    change = look_up(data["differences"][0], f"{measure}/{kind}/value")
    return change is not None and sign * change > 0


def failures(report: Report, agreeing: float, besides_crops: str = "subpixel") -> list[str]:
    found = [
        f"The result is no steadier than the original under {_SHIFTS[kind]}."
        for kind in ("crop", besides_crops)
        if not is_steadier(report, kind)
    ]
    if agreeing < _LEAST_AGREEMENT:
        found.append(
            f"The result has drifted: it gives only {agreeing:.0%} of the original's answers. "
            "Tune it for longer, or on more images."
        )
    return found
