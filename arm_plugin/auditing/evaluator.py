"""One model's way through the images of an audit."""

from array import array
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from torch import Tensor

from arm_plugin.auditing.layers import feature_errors
from arm_plugin.auditing.plan import Plan
from arm_plugin.auditing.settings import Settings
from arm_plugin.auditing.tasks import TASKS
from arm_plugin.data.bands import Picture
from arm_plugin.data.collection import Collection, Sample
from arm_plugin.data.views import Scene
from arm_plugin.inference import Predictor


class Case(NamedTuple):
    sample: Sample
    scene: Scene
    plan: Plan
    views: list[Tensor]


class Evaluator:
    """Keeps a few numbers for each image, and no pixels. `baseline` is a locked model's own."""

    def __init__(
        self,
        predictor: Predictor,
        collection: Collection,
        settings: Settings,
        baseline: "Evaluator | None" = None,
    ) -> None:
        self.predictor, self.settings, self.baseline = predictor, settings, baseline
        self.device = str(settings.device or predictor.best_device)
        self.task = TASKS[predictor.task](predictor, collection, settings)
        self.deltas: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._tallies: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def scene(self, sample: Sample, picture: Picture | None = None) -> Scene:
        if picture is None:
            picture = sample.open(self.predictor.preprocessing.reading)
        return self.predictor.scene(sample, picture, self.settings.crop_shift or 0)

    def prepare(self, sample: Sample, picture: Picture, index: int) -> Case:
        scene, plan = self.scene(sample, picture), Plan.draw(self.settings, index)
        return Case(
            sample, scene, plan, plan.views(scene, self.task.is_cheap and self.settings.ood)
        )

    def evaluate(self, cases: list[Case]) -> None:
        answers = iter(self.predictor.answer([view for case in cases for view in case.views]))
        for sample, scene, plan, views in cases:
            if len(self.tallies("consistency/crop")) < self.settings.delta_images:
                for name, delta in feature_errors(self.predictor, scene).items():
                    self.deltas[name].append(delta)
            own = [next(answers) for _ in views]
            for name, pair in self.task.score(own, plan, sample, scene).items():
                self._tallies[name].extend(map(float, pair))

    @property
    def measure_names(self) -> list[str]:
        return list(self._tallies)

    def tallies(self, measure: str) -> np.ndarray:
        """(images, 2): each image's total, and how many that is over."""
        return np.frombuffer(self._tallies.get(measure, b"")).reshape(-1, 2)
