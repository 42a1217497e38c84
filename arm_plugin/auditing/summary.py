"""The figures of an audit, as the data of its JSON report."""

import dataclasses
import math
import platform
from typing import Any

import numpy as np
import PIL
import timm
import torch

from arm_plugin.auditing.evaluator import Evaluator
from arm_plugin.auditing.measures import is_share
from arm_plugin.data.collection import Collection
from arm_plugin.errors import some_of
from arm_plugin.metrics.intervals import difference, estimate
from arm_plugin.version import __version__

FORMAT = 1
ENOUGH_IMAGES = 100
_LOSING_LAYERS = 3


def summarise(
    models: list[Evaluator],
    collection: Collection,
    count: int,
    skipped: dict[str, str],
    corruptions: list[dict[str, Any]] | None,
) -> dict[str, Any]:
    entries = [_model_entry(model, collection) for model in models]
    for entry, errors in zip(entries, corruptions or [], strict=False):
        entry["corruptions"] = errors
    is_scored = models[0].subject.task == ("detection" if collection.coco else "classification")
    notes = list(collection.notes) if is_scored else []
    if count < ENOUGH_IMAGES:
        notes.append(
            f"A sample of {count} is too small to conclude from. Use {ENOUGH_IMAGES} or more."
        )
    return {
        "format": FORMAT,
        "task": models[0].subject.task,
        "images": {
            "source": collection.description,
            "count": count,
            "skipped": [{"name": name, "reason": reason} for name, reason in skipped.items()],
        },
        "models": entries,
        "differences": [_difference_entry(model, models) for model in models[1:]],
        "notes": notes,
        "versions": {
            "arm_plugin": __version__,
            "python": platform.python_version(),
            **{module.__name__: str(module.__version__) for module in (torch, timm, np, PIL)},
        },
    }


def _model_entry(model: Evaluator, collection: Collection) -> dict[str, Any]:
    subject = model.subject
    figures = {name: estimate(model.tallies(name), is_share(name)) for name in model.measure_names}
    notes = list(subject.notes)
    if subject.weights == "untrained":
        notes.insert(0, "It has no trained weights, so its figures describe a random network.")
    if figures["consistency/crop"] is None:
        notes.append(f"It made no detection with a score of {model.settings.confident} or more.")
    entry = {"name": subject.name, "weights": subject.weights, "accuracy": None, **_nested(figures)}
    means = {name: np.mean(pairs, 0).round(6).tolist() for name, pairs in model.deltas.items()}
    layers = [
        {"layer": n, "value": d, "own": own}
        for n, (d, own) in means.items()
        if math.isfinite(d + own)
    ]
    if layers:
        worst = sorted(layers, key=lambda layer: -layer["own"])[:_LOSING_LAYERS]
        entry["delta"] = layers
        entry["losing_layers"] = [layer["layer"] for layer in worst if layer["own"] > 0]
    if model.categories and collection.coco:
        from arm_plugin.metrics.delta_ap import delta_ap

        entry["delta_ap"] = delta_ap(collection.coco, model.results)
        if model.strange_labels and subject.classes is None:
            notes.append(
                f"Its labels {some_of(map(str, model.strange_labels))} are no category ids of "
                "the annotations, so AP may be wrong. Give its classes in order with --classes."
            )
    framing = dataclasses.asdict(model.framing)
    framing = {
        key: list(value) if isinstance(value, tuple) else value for key, value in framing.items()
    }
    return {**entry, "framing": framing, "device": subject.device, "notes": notes}


def _difference_entry(model: Evaluator, models: list[Evaluator]) -> dict[str, Any]:
    baseline = next((each for each in models if each.subject is model.subject.unlocked), models[0])
    figures = {
        name: difference(model.tallies(name), baseline.tallies(name), is_share(name))
        for name in model.measure_names
    }
    return {"name": model.subject.name, "baseline": baseline.subject.name, **_nested(figures)}


def _nested(figures: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, figure in figures.items():
        *parents, leaf = name.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = figure
    return tree
