"""One model's way through the images of an audit."""

from array import array
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from arm_plugin.auditing import labels, measures
from arm_plugin.auditing.layers import feature_errors
from arm_plugin.auditing.outputs import check_box_format
from arm_plugin.auditing.settings import Settings
from arm_plugin.auditing.subject import Subject
from arm_plugin.data.class_names import ClassNames
from arm_plugin.data.collection import Collection, Sample
from arm_plugin.data.views import SMALL_INPUT, Framing, Picture, Scene, Shift
from arm_plugin.errors import UsageError
from arm_plugin.metrics.dense import Detections

_LONGEST_SIDE = 1333


class Case(NamedTuple):
    sample: Sample
    scene: Scene
    plan: measures.Plan
    views: list[Tensor]


class Evaluator:
    """Keeps a few numbers for each image, and no pixels."""

    def __init__(
        self, subject: Subject, collection: Collection, first: Picture, settings: Settings
    ) -> None:
        self.subject = subject
        self.settings = settings
        as_given = isinstance(first, Tensor) and settings.size is None
        side = settings.size or 224
        square = (
            Framing() if as_given else Framing((side, side), 0.875 if side > SMALL_INPUT else 1.0)
        )
        answer = subject.probe(Scene(first, subject.framing or square, 0).view(Shift()))
        if isinstance(answer, Detections):
            check_box_format(answer)
        self.classifies = subject.task == "classification"
        if settings.size:
            whole = Framing(limits=(4 * settings.size, settings.size))
        else:
            whole = Framing(limits=(_LONGEST_SIDE,) * 2, enlarge=False)
        self.framing = subject.framing or (square if self.classifies or as_given else whole)
        on_cpu = subject.device == "cpu"
        usual_batch = (8 if on_cpu else 128) if self.classifies else (1 if on_cpu else 4)
        subject.batch_size = settings.batch_size or usual_batch

        if self.classifies:
            self.names = labels.name_classes(subject, len(answer), collection.samples)
            labels.note_unmatched(subject, self.names, collection.samples)
        else:
            self.names = ClassNames(subject.classes or [])
        self.categories: dict[int, int] = {}
        if subject.task == "detection" and collection.coco and settings.ap_offset:
            self.categories = labels.category_ids(subject, collection.coco)
        self.strange_labels: set[int] = set()
        self.results: list[dict[int, np.ndarray]] = [
            {} for _ in range((settings.ap_offset + 1) ** 2)
        ]
        self.deltas: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._tallies: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def scene(self, picture: Picture) -> Scene:
        assert self.settings.crop_shift
        is_normalised = isinstance(picture, Tensor) and (picture.min() < 0 or picture.max() > 1)
        if is_normalised and self.subject.framing is not None:
            raise UsageError(
                f"{self.subject.name} normalises its input, so tensors must lie from 0 to 1. "
                "To pass them on as they are, call model.eval() and audit `lambda x: model(x)`."
            )
        return Scene(picture, self.framing, self.settings.crop_shift)

    def prepare(self, sample: Sample, picture: Picture, index: int) -> Case:
        scene, plan = self.scene(picture), measures.Plan.draw(self.settings, index)
        return Case(sample, scene, plan, plan.views(scene, self.classifies and self.settings.ood))

    def examine(self, cases: list[Case]) -> None:
        answers = iter(self.subject.predict([view for case in cases for view in case.views]))
        for case in cases:
            if len(self.tallies("consistency/crop")) < self.settings.delta_images:
                for name, delta in feature_errors(self.subject, case.scene).items():
                    self.deltas[name].append(delta)
            for name, pair in self._score(case, [next(answers) for _ in case.views]).items():
                self._tallies[name].extend(map(float, pair))
            if self.categories and case.sample.coco_id is not None:
                self._detect_at_offsets(case.scene, case.sample.coco_id)

    @property
    def measure_names(self) -> list[str]:
        return list(self._tallies)

    def tallies(self, measure: str) -> np.ndarray:
        """(images, 2): each image's total, and how many that is over."""
        return np.frombuffer(self._tallies.get(measure, b"")).reshape(-1, 2)

    def _score(self, case: Case, answers: list[Any]) -> measures.Tallies:
        if self.classifies:
            return measures.score_classifier(
                answers, case.plan, self.names.label(case.sample.folders)
            )
        if self.subject.task == "segmentation":
            return measures.score_segmenter(answers, case.plan)
        return measures.score_detector(
            answers, case.plan, case.scene.window, self.settings.confident
        )

    def _detect_at_offsets(self, scene: Scene, image_id: int) -> None:
        reach = self.settings.ap_offset
        found: list[Detections] = self.subject.predict(scene.pasted(reach))
        for index, (boxes, scores, classes) in enumerate(found):
            offset = torch.tensor(divmod(index, reach + 1)[::-1] * 2)
            boxes = (boxes - offset) / torch.tensor(scene.scale[::-1] * 2)
            ids = torch.tensor([self.categories.get(label, -1) for label in classes.tolist()])
            confident = classes[scores >= self.settings.confident]
            self.strange_labels |= set(confident.tolist()) - self.categories.keys()
            rows = [boxes[:, :2], boxes[:, 2:] - boxes[:, :2], scores[:, None], ids[:, None]]
            self.results[index][image_id] = torch.cat([part.double() for part in rows], 1).numpy()
