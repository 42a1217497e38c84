"""What the page shows of the worst images: each model's answers along a sweep of shifts."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from arm_plugin.auditing.evaluator import Evaluator
from arm_plugin.auditing.measures import top_class
from arm_plugin.data.collection import Sample
from arm_plugin.data.views import Scene, Shift
from arm_plugin.metrics.dense import compare_boxes, same_pixels

CONFIDENCE = {
    "classification": "Probability of the unshifted view's label",
    "detection": "Share of confident boxes that stay",
    "segmentation": "Share of pixels that keep their label",
}
_EXAMPLES = 3
_SHOWN_SIDE = 480


class Frame(NamedTuple):
    shift: int
    caption: str
    changed: bool
    boxes: list[tuple[list[float], str]] = []
    overlay: str = ""


def worst_samples(models: list[Evaluator], samples: list[Sample]) -> list[Sample]:
    """Each model's least steady image under crops, in turn, so that the choice favours none."""
    rankings = []
    for model in models:
        agreeing, count = model.tallies("consistency/crop").T
        unsteadiness = (count - agreeing) / np.maximum(count, 1)
        if model.classifies:
            unsteadiness = unsteadiness + model.tallies("probability_spread/crop")[:, 0]
        rankings.append(np.lexsort((count == 0, -unsteadiness))[:_EXAMPLES])
    chosen = list(dict.fromkeys(np.stack(rankings, 1).flatten().tolist()))
    return [samples[index] for index in chosen[: max(_EXAMPLES, len(models))]]


class Sweep:
    """One model on one image. A view that several charts need is run once."""

    def __init__(self, model: Evaluator, sample: Sample) -> None:
        self.model = model
        self.scene: Scene = model.scene(sample.open())
        self.reach = min(self.scene.margin, 4)
        self._answers: dict[Shift, Any] = {}

    def picture(self) -> str:
        return _data_url(self.scene.canvas, "JPEG")

    def frames(self) -> list[Frame]:
        shifts = [Shift("crop", 0, columns) for columns in range(-self.reach, self.reach + 1)]
        return [
            self._frame(shift, answer)
            for shift, answer in zip(shifts, self._run(shifts), strict=True)
        ]

    def curve(self, circular: bool) -> list[tuple[float, float]]:
        """Confidence along a row. A classifier is cheap enough for quarter pixels."""
        step = 0.25 if self.model.classifies and not circular else 1
        places = np.arange(-self.reach, self.reach + step, step).tolist()
        shifts = [
            Shift("circular" if circular else "subpixel" if x % 1 else "crop", 0, x) for x in places
        ]
        return list(zip(places, self._confidences(shifts), strict=True))

    def grid(self) -> list[list[tuple[float, bool]]]:
        """Confidence under every nearby crop, and whether the answer changed."""
        reach = self.reach if self.model.classifies else min(self.reach, 2)
        offsets = range(-reach, reach + 1)
        table = []
        for shifts in ([Shift("crop", rows, columns) for columns in offsets] for rows in offsets):
            labels = map(self._relabelled, self._run(shifts))
            table.append(list(zip(self._confidences(shifts), labels, strict=True)))
        return table

    def _run(self, shifts: list[Shift]) -> list[Any]:
        new = [shift for shift in dict.fromkeys([Shift(), *shifts]) if shift not in self._answers]
        answers = self.model.subject.predict([self.scene.view(shift) for shift in new])
        self._answers.update(zip(new, answers, strict=True))
        return [self._answers[shift] for shift in shifts]

    def _relabelled(self, answer: Any) -> bool:
        return self.model.classifies and bool(
            top_class(answer) != top_class(self._answers[Shift()])
        )

    def _confidences(self, shifts: list[Shift]) -> list[float]:
        answers, first = self._run(shifts), self._answers[Shift()]
        values = []
        for shift, answer in zip(shifts, answers, strict=True):
            if self.model.classifies:
                value = answer[top_class(first)].nan_to_num(0)
            elif self.model.subject.task == "segmentation":
                value = same_pixels(first, answer, shift[1:]).float().mean()
            else:
                found = compare_boxes(
                    first, answer, shift[1:], self.scene.window, self.model.settings.confident
                )
                value = found.matched.float().mean().nan_to_num(1)
            values.append(value.item())
        return values

    def _name(self, label: int) -> str:
        names = self.model.names.shown
        return names[label] if 0 <= label < len(names) else f"class {label}"

    def _frame(self, shift: Shift, answer: Any) -> Frame:
        place, (kept,) = int(shift.columns), self._confidences([shift])
        if self.model.classifies:
            label = int(top_class(answer))
            caption = f"{self._name(label)} {answer[label]:.0%}" if label >= 0 else "not finite"
            return Frame(place, caption, self._relabelled(answer))
        if self.model.subject.task == "segmentation":
            colours = (answer[None] * torch.tensor([97, 57, 151])[:, None, None] + 40) % 256 / 255
            return Frame(
                place, f"{1 - kept:.1%} changed", kept < 0.99, overlay=_data_url(colours, "PNG")
            )
        shown = (answer.scores >= self.model.settings.confident) & answer.boxes.isfinite().all(1)
        boxes = [
            (box, f"{self._name(label)} {score:.0%}")
            for box, score, label in zip(*(part[shown].tolist() for part in answer), strict=True)
        ]
        return Frame(place, f"{len(boxes)} boxes, {kept:.0%} stay", kept < 1, boxes)


def _data_url(pixels: Tensor, kind: str) -> str:
    low, high = min(pixels.min().item(), 0), max(pixels.max().item(), 1)
    rgb = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
    scaled = ((rgb - low) / (high - low) * 255).round().byte()
    image = Image.fromarray(scaled.permute(1, 2, 0).numpy())
    image.thumbnail((_SHOWN_SIDE,) * 2, Image.Resampling["NEAREST" if kind == "PNG" else "LANCZOS"])
    content = io.BytesIO()
    image.save(content, kind, quality=88)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(content.getvalue()).decode()}"
