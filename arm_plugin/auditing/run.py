"""The audit itself."""

import dataclasses
import importlib
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from arm_plugin.auditing.corruptions import Corruptions
from arm_plugin.auditing.evaluator import Case, Evaluator
from arm_plugin.auditing.loading import load_subjects, model_files
from arm_plugin.auditing.report import Report
from arm_plugin.auditing.settings import Settings
from arm_plugin.auditing.summary import summarise
from arm_plugin.data.collection import Sample, collect, readable, subset
from arm_plugin.data.images import find_images
from arm_plugin.data.views import Framing, Picture, Scene
from arm_plugin.errors import UsageError, is_integer


def files_read(model: Any, images: Any, corruptions: Any = None) -> Iterator[str | Path]:
    """What an audit with these arguments reads, and so what its report must not replace."""
    yield from model_files(model)
    yield from collect(images).files()
    if isinstance(corruptions, str | Path):
        yield from find_images(Path(corruptions).expanduser())


def audit(model: Any, images: Any = None, **options: Any) -> Report:
    """Measure how much a model's answers change when its input moves.

    Args:
        model: A timm name or model, a checkpoint from `arm-plugin train`, a (config, checkpoint)
            tuple, or a callable on (B, 3, H, W) RGB from 0 to 1. A list, or a dict by name, holds
            several, which are compared with the first.
        images: A file, a folder, a tensor, or a list of paths, PIL images or tensors.
        options: The fields of `Settings`.
    """
    start = time.perf_counter()
    settings = Settings(**options)
    collection = collect(images)
    skipped = collection.skipped
    chosen = subset(collection.samples, settings.limit, settings.seed)
    _, first = next(readable(chosen, skipped), (None, None))
    if first is None:
        raise UsageError(f"No image can be used, of {len(chosen)}. {next(iter(skipped.values()))}")

    with ExitStack() as stack:
        subjects = load_subjects(model, settings)
        for subject in subjects:
            stack.enter_context(subject.running())
        models = []
        for subject in subjects:
            models.append(Evaluator(subject, collection, first, settings))
            if settings.lock:
                models.append(Evaluator(subject.locked(), collection, first, settings))
        if len({subject.task for subject in subjects}) > 1:
            tasks = ", ".join(f"{subject.name} does {subject.task}" for subject in subjects)
            raise UsageError(f"Models side by side need one task: {tasks}.")
        side = min(min(Scene(first, each.framing, 0).window) for each in models)
        # The first picture's size must not set the shifts for all of them.
        settings = settings.for_input(224 if models[0].framing.limits else side)
        for each in models:
            each.settings = settings
        if any(each.categories for each in models):
            importlib.import_module("pycocotools")  # its absence must not cost a whole run
        corruptions = (
            Corruptions(settings, collection.samples, models) if settings.corruptions else None
        )

        samples = _examine(models, readable(settings.with_progress(chosen, "Auditing"), skipped))
        errors = corruptions.measure(skipped) if corruptions else None
    data = summarise(models, collection, len(samples), skipped, errors)
    data["settings"] = _recorded(settings)
    forward = sum(each.subject.forward_seconds for each in models)
    data["seconds"] = {"total": round(time.perf_counter() - start, 3), "forward": round(forward, 3)}
    return Report(data, models, samples, [*model_files(model), *collection.files()])


def _examine(models: list[Evaluator], pictures: Iterator[tuple[Sample, Picture]]) -> list[Sample]:
    """Returns the samples that were read. An unreadable one changes no other's views."""
    samples: list[Sample] = []
    # Models that want the same framing get the very same tensors.
    framers = {model.framing: model for model in models}
    waiting: dict[Framing, list[Case]] = {framing: [] for framing in framers}
    batch_size = max(model.subject.batch_size for model in models)

    def examine_waiting() -> None:
        for model in models:
            model.examine(waiting[model.framing])
        for cases in waiting.values():
            cases.clear()

    for sample, picture in pictures:
        for framing, framer in framers.items():
            waiting[framing].append(framer.prepare(sample, picture, len(samples)))
        samples.append(sample)
        if sum(len(case.views) for case in waiting[models[0].framing]) >= batch_size:
            examine_waiting()
    examine_waiting()
    return samples


def _recorded(settings: Settings) -> dict[str, Any]:
    values = {k: int(v) if is_integer(v) else v for k, v in dataclasses.asdict(settings).items()}
    del values["progress"]
    if not isinstance(settings.corruptions, bool):
        values["corruptions"] = str(settings.corruptions)
    values["device"] = settings.device and str(settings.device)
    return values
