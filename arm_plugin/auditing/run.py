"""The audit itself."""

import dataclasses
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from arm_plugin.adapters.record import as_json
from arm_plugin.auditing.corruptions import Corruptions
from arm_plugin.auditing.evaluator import Case, Evaluator
from arm_plugin.auditing.examples import worst_examples
from arm_plugin.auditing.report import Report
from arm_plugin.auditing.settings import Settings
from arm_plugin.auditing.summary import image_rows, summarise
from arm_plugin.data.bands import Remarks
from arm_plugin.data.collection import Collection, Sample, collect, readable, subset
from arm_plugin.data.images import UnreadableImage, find_images
from arm_plugin.errors import UsageError
from arm_plugin.inference import Predictor, load
from arm_plugin.inference.factory import files_of
from arm_plugin.inference.preprocessing import USUAL_SIDE
from arm_plugin.inference.probing import probe
from arm_plugin.inference.streaming import from_first_readable


def model_files(models: Any) -> Iterator[Path]:
    if isinstance(models, Mapping | list | tuple):
        for each in models.values() if isinstance(models, Mapping) else models:
            yield from model_files(each)
    else:
        yield from files_of(models)


def files_read(model: Any, images: Any, corruptions: Any = None) -> Iterator[str | Path]:
    """What an audit with these arguments reads, and so what its report must not replace."""
    yield from model_files(model)
    yield from collect(images).files()
    if isinstance(corruptions, str | Path):
        yield from find_images(Path(corruptions).expanduser())


def audit(model: Any, images: Any = None, **options: Any) -> Report:
    """Measure how much a model's answers change when its input moves.

    Args:
        model: Whatever `load` opens, a (source, checkpoint) tuple, or a `Predictor`. A list, or a
            dict by name, holds several, which are compared with the first.
        images: A file, a folder, a tensor, an array, or a list of those or of PIL images.
        options: The fields of `Settings`.
    """
    start = time.perf_counter()
    settings = Settings(**options)
    collection = collect(images)
    skipped = collection.skipped
    chosen = from_first_readable(subset(collection.samples, settings.limit, settings.seed), skipped)

    with ExitStack() as stack:
        predictors = _load_all(model, settings)
        for predictor in predictors:
            stack.enter_context(predictor.running(str(settings.device or predictor.best_device)))
            probe(predictor, chosen)
        if len({predictor.task for predictor in predictors}) > 1:
            tasks = ", ".join(f"{each.name} does {each.task}" for each in predictors)
            raise UsageError(f"Models side by side need one task: {tasks}.")
        settings = settings.for_input(min(_side(each, chosen) for each in predictors))
        models = []
        for predictor in predictors:
            models.append(Evaluator(predictor, collection, settings))
            if settings.lock:
                locked = predictor.locked()
                locked.notes = []
                models.append(Evaluator(locked, collection, settings, baseline=models[-1]))
        corruptions = (
            Corruptions(settings, collection.samples, models) if settings.corruptions else None
        )
        samples = _evaluate(models, settings.with_progress(list(chosen), "Auditing"), collection)
        errors = corruptions.measure(skipped) if corruptions else None
    data = summarise(models, collection, len(samples), skipped, errors)
    data["settings"] = _recorded(settings)
    forward = sum(each.predictor.forward_seconds for each in models)
    data["seconds"] = {"total": round(time.perf_counter() - start, 3), "forward": round(forward, 3)}
    examples, rows = partial(worst_examples, models, samples), partial(image_rows, models, samples)
    return Report(data, examples, rows, [*model_files(model), *collection.files()])


def _load_all(models: Any, settings: Settings) -> list[Predictor]:
    if isinstance(models, Mapping):
        named = list(models.items())
    else:
        named = [(None, model) for model in (models if isinstance(models, list) else [models])]
    if not named:
        raise UsageError("There is no model to audit.")
    predictors: list[Predictor] = []
    for name, model in named:
        with torch.random.fork_rng(devices=[]):  # a model without weights is then repeatable
            torch.default_generator.manual_seed(settings.seed)
            predictor = load(model, **settings.for_loading())
        predictor.name, predictor.forward_seconds = str(name or predictor.name), 0.0
        if any(other.name == predictor.name for other in predictors):
            predictor.name += f" ({len(predictors) + 1})"
        is_named = isinstance((model[0] if isinstance(model, tuple) else model), str | Path)
        if is_named and hasattr(getattr(predictor.model, "roi_head", None), "mask_head"):
            predictor.model.roi_head.mask_head = None  # only boxes are measured
        predictors.append(predictor)
    return predictors


def _side(predictor: Predictor, samples: Iterable[Sample]) -> int:
    """The shortest of its input. The first picture's size must not set the shifts for all."""
    scene = predictor.scene(*next(readable(samples, {}, predictor.preprocessing.reading)))
    return USUAL_SIDE if scene.framing.limits else min(scene.window)


def _evaluate(
    models: list[Evaluator], chosen: Iterable[Sample], collection: Collection
) -> list[Sample]:
    """Returns the samples that were read. An unreadable one changes no other's views."""
    samples: list[Sample] = []
    remarks = Remarks()
    # Models that want the same pictures get the very same tensors.
    keys = [model.predictor.preprocessing for model in models]
    framers = dict(zip(keys, models, strict=True))
    waiting: dict[Any, list[Case]] = {key: [] for key in framers}
    batch_size = max(model.predictor.usual_batch() for model in models)

    def evaluate_waiting() -> None:
        for key, model in zip(keys, models, strict=True):
            model.evaluate(waiting[key])
        for cases in waiting.values():
            cases.clear()

    for sample in chosen:
        try:
            pictures = {each: sample.read(each) for each in {key.reading for key in framers}}
        except UnreadableImage as error:
            collection.skipped[sample.name] = str(error)
            continue
        for key, framer in framers.items():
            picture, remarked = pictures[key.reading]
            waiting[key].append(framer.prepare(sample, picture, len(samples)))
            remarks.add(sample.name, remarked)
        samples.append(sample)
        if sum(len(case.views) for case in waiting[keys[0]]) >= batch_size:
            evaluate_waiting()
    if not samples:
        raise UsageError(f"No image suits every model. {next(iter(collection.skipped.values()))}")
    evaluate_waiting()
    collection.remarks += remarks.notes()
    return samples


def _recorded(settings: Settings) -> dict[str, Any]:
    values = dataclasses.asdict(settings) | dict(device=settings.device and str(settings.device))
    del values["progress"]
    if not isinstance(settings.corruptions, bool):
        values["corruptions"] = str(settings.corruptions)
    return json.loads(json.dumps(values, default=as_json))
