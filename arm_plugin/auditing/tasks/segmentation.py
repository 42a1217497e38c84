"""A segmenter flips where a pixel of the scene changes its label."""

from typing import Any

import torch

from arm_plugin.auditing.plan import Plan
from arm_plugin.auditing.tasks.base import Shown, Tallies, Task, finite_sum
from arm_plugin.data.collection import Sample
from arm_plugin.data.views import Scene, Shift
from arm_plugin.inference.drawing import colours
from arm_plugin.metrics.dense import same_pixels


class Segmentation(Task):
    def score(self, answers: list[Any], plan: Plan, sample: Sample, scene: Scene) -> Tallies:
        tallies = {}
        for kind, pairs in plan.by_kind(answers):
            agreeing = [same_pixels(answers[0], each, shift[1:]).flatten() for shift, each in pairs]
            tallies[f"consistency/{kind}"] = finite_sum(torch.cat(agreeing))
        return tallies

    def confidence(self, first: Any, answer: Any, shift: Shift, scene: Scene) -> float:
        return same_pixels(first, answer, shift[1:]).float().mean().item()

    def show(self, first: Any, answer: Any, kept: float) -> Shown:
        return Shown(f"{1 - kept:.1%} changed", kept < 0.99, overlay=colours(answer) / 255)
