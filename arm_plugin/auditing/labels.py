"""Gives a model's classes to the samples, and COCO's category ids to its detections."""

from typing import Any

from timm.data import ImageNetInfo

from arm_plugin.auditing.subject import Subject
from arm_plugin.data.class_names import ClassNames, composed
from arm_plugin.data.collection import Sample
from arm_plugin.errors import UsageError, some_of


def name_classes(subject: Subject, count: int, samples: list[Sample]) -> ClassNames:
    """The names of a classifier's `count` outputs. What is assumed goes into its notes."""
    folders = sorted({sample.folders[0] for sample in samples if sample.folders})
    if subject.classes is not None:
        if len(subject.classes) > count:
            raise UsageError(
                f"{subject.name} has {count} outputs for {len(subject.classes)} classes."
            )
        return ClassNames([*subject.classes, *map(str, range(len(subject.classes), count))])
    if count == 1000:
        subject.notes.append("Its 1,000 outputs are taken for ImageNet's classes.")
        return ClassNames(ImageNetInfo().label_names())
    indices = [str(index) for index in range(count)]
    if len(folders) == count and set(folders) != set(indices):
        subject.notes.append("Its outputs are taken for the class folders, in sorted order.")
        return ClassNames(folders)
    if len(folders) > 10 and set(folders) <= set(indices):
        subject.notes.append(
            "The folders' numbers are taken for its outputs' indices. If it was trained on them in "
            "sorted order (0, 1, 10, 11, 2…), give that order with --classes."
        )
    return ClassNames(indices)


def note_unmatched(subject: Subject, names: ClassNames, samples: list[Sample]) -> None:
    places = {sample.folders for sample in samples if sample.folders}
    if unmatched := {"/".join(place) for place in places if names.label(place) is None}:
        effect = (
            "There is no accuracy" if len(unmatched) == len(places) else "Accuracy leaves them out"
        )
        subject.notes.append(
            f"The folders {some_of(unmatched)} match none of its classes "
            f"({', '.join(names.shown[:3])}, …), or several. {effect}. Rename them, or give the "
            "model's classes in order with --classes."
        )


def category_ids(subject: Subject, coco: dict[str, Any]) -> dict[int, int]:
    """From a detector's labels to the file's categories. Without class names, they are equal."""
    if subject.classes is None:
        return {category["id"]: category["id"] for category in coco["categories"]}
    ids = {composed(category["name"]): category["id"] for category in coco["categories"]}
    names = [composed(name) for name in subject.classes]
    known = {label: ids[name] for label, name in enumerate(names) if name in ids}
    used = {annotation["category_id"] for annotation in coco["annotations"]}
    if not known:
        subject.notes.append(
            f"There is no ΔAP: none of its classes ({some_of(subject.classes)}) is among the "
            f"annotations' ({some_of(ids)})."
        )
    elif missed := [name for name, key in ids.items() if key in used and name not in names]:
        subject.notes.append(f"It has no class for {some_of(missed)}, whose AP counts as 0.")
    return known
