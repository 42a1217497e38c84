"""Which views of an image are run, and what is counted from the answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arm_plugin.auditing.settings import Settings
from arm_plugin.data.views import KINDS, Scene, Shift, draw_shift
from arm_plugin.metrics.dense import compare_boxes, same_pixels

Tallies = dict[str, tuple[float, float]]  # for each measure, a total and how many it is over
ERASED_SHARES = (0.25, 0.5)
_MEANS = ("probability_spread", "total_variation", "box_jitter", "score_spread")


def is_share(measure: str) -> bool:
    return not measure.startswith(_MEANS)


@dataclass(frozen=True)
class Plan:
    """The random choices for one image. They depend on the seed and its place alone."""

    shifts: list[Shift]
    erased_at: tuple[float, float]

    @classmethod
    def draw(cls, settings: Settings, index: int) -> "Plan":
        assert settings.circular_shift and settings.crop_shift
        random = np.random.default_rng([settings.seed, index])
        erased_at = (random.random(), random.random())
        shifts = []
        for _ in range(settings.shifts):
            shifts += [
                Shift("circular", *draw_shift(settings.circular_shift, random)),
                Shift("crop", *draw_shift(settings.crop_shift, random)),
                Shift("subpixel", *random.uniform(-0.5, 0.5, 2).tolist()),
            ]
        return cls(shifts, erased_at)

    def views(self, scene: Scene, ood: bool) -> list[Tensor]:
        """The unshifted view and the shifted ones; with `ood`, three more for each altered set."""
        views = [scene.view(shift) for shift in (Shift(), *self.shifts)]
        if ood:
            erased = [scene.erased(share, self.erased_at) for share in ERASED_SHARES]
            for altered in (scene.flipped(), *erased):
                views += [altered.view(shift) for shift in (Shift(), *self.shifts[:2])]
        return views

    def by_kind(self, outputs: list[Any]) -> Iterator[tuple[str, list[tuple[Shift, Any]]]]:
        pairs = list(zip(self.shifts, outputs[1:], strict=False))
        for kind in KINDS:
            yield kind, [(shift, output) for shift, output in pairs if shift.kind == kind]


def top_class(probabilities: Tensor) -> Tensor:
    """-1 where the logits were not finite, which counts as wrong and as inconsistent."""
    return probabilities.argmax(-1).masked_fill(probabilities.isnan().any(-1), -1)


def score_classifier(outputs: list[Tensor], plan: Plan, label: int | None) -> Tallies:
    classes = top_class(torch.stack(outputs)).tolist()
    labelled = label is not None
    tallies: Tallies = {"accuracy": (classes[0] == label, labelled)}
    for kind, pairs in plan.by_kind(list(range(len(outputs)))):
        places = [place for _, place in pairs]
        agreeing = sum(classes[place] == classes[0] != -1 for place in places)
        probabilities = torch.stack([outputs[place] for place in (0, *places)])
        own = probabilities[:, classes[0]]
        tallies |= {
            f"consistency/{kind}": (agreeing, len(places)),
            f"worst_shift_accuracy/{kind}": (
                classes[0] == label and agreeing == len(places),
                labelled,
            ),
            f"probability_spread/{kind}": _finite((own.max() - own.min())[None]),
            f"total_variation/{kind}": _finite((probabilities[1:] - outputs[0]).abs().sum(1) / 2),
        }
    names = ["flipped", *(f"erased/{share}" for share in ERASED_SHARES)]
    for name, start in zip(names, range(1 + len(plan.shifts), len(outputs), 3), strict=False):
        unshifted, rolled, cropped = classes[start : start + 3]
        tallies |= {
            f"{name}/accuracy": (unshifted == label, labelled),
            f"{name}/consistency/circular": (rolled == unshifted != -1, 1),
            f"{name}/consistency/crop": (cropped == unshifted != -1, 1),
        }
    return tallies


def score_detector(outputs: list[Any], plan: Plan, size: list[int], confident: float) -> Tallies:
    tallies = {}
    for kind, pairs in plan.by_kind(outputs):
        found = [
            compare_boxes(outputs[0], each, shift[1:], size, confident) for shift, each in pairs
        ]
        columns = map(torch.cat, zip(*found, strict=True))
        for name, values in zip(
            ("consistency", "box_jitter", "score_spread"), columns, strict=True
        ):
            tallies[f"{name}/{kind}"] = _finite(values)
    return tallies


def score_segmenter(outputs: list[Tensor], plan: Plan) -> Tallies:
    tallies = {}
    for kind, pairs in plan.by_kind(outputs):
        agreeing = [same_pixels(outputs[0], each, shift[1:]).flatten() for shift, each in pairs]
        tallies[f"consistency/{kind}"] = _finite(torch.cat(agreeing))
    return tallies


def _finite(values: Tensor) -> tuple[float, float]:
    return values.double().nansum().item(), (~values.isnan()).sum().item()
