"""A segmenter flips where a pixel of the scene changes its label."""

from typing import Any

from arm_plugin.auditing.plan import Plan
from arm_plugin.auditing.tasks.base import Shown, Tallies, Task
from arm_plugin.data.collection import Sample
from arm_plugin.data.views import Scene, Shift
from arm_plugin.inference.drawing import colours
from arm_plugin.metrics.dense import same_pixels


class Segmentation(Task):
    def compare(self, first: Any, answer: Any, shift: Shift, scene: Scene) -> Any:
        agreeing = same_pixels(first, answer, shift[1:])
        return int(agreeing.sum()), agreeing.numel()

    def score(self, answers: list[Any], plan: Plan, sample: Sample, scene: Scene) -> Tallies:
        return {
            f"consistency/{kind}": (sum(n[0] for _, n in pairs), sum(n[1] for _, n in pairs))
            for kind, pairs in plan.by_kind(answers)
        }

    def confidence(self, first: Any, answer: Any, shift: Shift, scene: Scene) -> float:
        return same_pixels(first, answer, shift[1:]).float().mean().item()

    def show(self, first: Any, answer: Any, kept: float) -> Shown:
        return Shown(f"{1 - kept:.1%} changed", kept < 0.99, overlay=colours(answer) / 255)
