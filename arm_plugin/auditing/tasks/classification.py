"""A classifier flips where its most probable class changes."""

from typing import Any

import torch
from torch import Tensor

from arm_plugin.auditing.plan import Plan
from arm_plugin.auditing.settings import ERASED_SHARES, Settings
from arm_plugin.auditing.tasks.base import Shown, Tallies, Task, finite_sum
from arm_plugin.data.class_names import ClassNames
from arm_plugin.data.collection import Collection, Sample
from arm_plugin.data.views import Scene, Shift
from arm_plugin.errors import some_of
from arm_plugin.inference import Predictor
from arm_plugin.inference.results import class_name, top_class


class Classification(Task):
    is_cheap = True

    def __init__(self, predictor: Predictor, collection: Collection, settings: Settings) -> None:
        super().__init__(predictor, collection, settings)
        self.names = _name_classes(predictor, collection.samples)
        _note_unmatched(predictor, self.names, collection.samples)

    def score(self, answers: list[Any], plan: Plan, sample: Sample, scene: Scene) -> Tallies:
        self.labels.append(class_name(self.names.shown, int(top_class(answers[0]))))
        return _score(answers, plan, self.names.label(sample.folders))

    def confidence(self, first: Any, answer: Any, shift: Shift, scene: Scene) -> float:
        return answer[top_class(first)].nan_to_num(0).item()

    def show(self, first: Any, answer: Any, kept: float) -> Shown:
        label = int(top_class(answer))
        caption = class_name(self.names.shown, label) + f" {answer[label]:.0%}" * (label >= 0)
        return Shown(caption, label != int(top_class(first)))


def _score(outputs: list[Tensor], plan: Plan, label: int | None) -> Tallies:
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
            f"probability_spread/{kind}": finite_sum((own.max() - own.min())[None]),
            f"total_variation/{kind}": finite_sum(
                (probabilities[1:] - outputs[0]).abs().sum(1) / 2
            ),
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


def _name_classes(predictor: Predictor, samples: list[Sample]) -> ClassNames:
    """Where the model has no names, the folders may give them. Guesses go into its notes."""
    folders = sorted({sample.folders[0] for sample in samples if sample.folders})
    indices = [str(index) for index in range(predictor.class_count or 0)]
    if (names := predictor.given_classes) is not None:
        return ClassNames([*names, *indices[len(names) :]])
    if len(folders) == len(indices) and set(folders) != set(indices):
        predictor.note("Its outputs are taken for the class folders, in sorted order.")
        return ClassNames(folders)
    if len(folders) == len(indices) - 1 > 0:
        predictor.note(
            "It has one output more than there are class folders. If that is a background class, "
            "give its classes in order with --classes."
        )
    if len(folders) > 10 and set(folders) <= set(indices):
        predictor.note(
            "The folders' numbers are taken for its outputs' indices. If it was trained on them in "
            "sorted order (0, 1, 10, 11, 2…), give that order with --classes."
        )
    return ClassNames(indices)


def _note_unmatched(predictor: Predictor, names: ClassNames, samples: list[Sample]) -> None:
    places = {sample.folders for sample in samples if sample.folders}
    if unmatched := {"/".join(place) for place in places if names.label(place) is None}:
        effect = (
            "There is no accuracy" if len(unmatched) == len(places) else "Accuracy leaves them out"
        )
        predictor.note(
            f"The folders {some_of(unmatched)} match none of its classes "
            f"({', '.join(names.shown[:3])}, …), or several. {effect}. Rename them, or give the "
            "model's classes in order with --classes."
        )
